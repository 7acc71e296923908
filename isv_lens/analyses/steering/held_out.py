"""The chosen cells on test: Table 1, with intervals, a random-flip control and drift."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from isv_lens.analyses.steering.config import N_RANDOM_FLIPS, Goal
from isv_lens.analyses.steering.grid import SIGNS, Cell, for_goal
from isv_lens.analyses.steering.limits import Limits
from isv_lens.core import stats
from isv_lens.core.interventions import Steering
from isv_lens.scoring.evaluator import Evaluator


@dataclass(eq=False)
class HeldOut:
    evaluator: Evaluator
    limits: Limits
    samples: list[dict[str, Any]] = field(default_factory=list)
    _rows: list[dict[str, Any]] = field(default_factory=list)
    _steerings: list[Sequence[Steering]] = field(default_factory=list)

    def add_goal(self, goal: Goal, chosen: Mapping[str, Cell | None], seed: int) -> None:
        """A method none of whose cells passed stays unsteered, with k = 0."""
        self._add("baseline", goal, None, [()])
        reference = None
        for method, cell in chosen.items():
            values = self._add(method, goal, cell, [cell.bundle.interventions if cell else ()], reference)
            reference = values if method == "iti" else reference
        if flipped := chosen["iti-rrf"]:
            self._add("random-flip", goal, flipped, _shuffled_signs(flipped.bundle.interventions, seed), reference)

    def table(self) -> pd.DataFrame:
        drifts = iter(self.evaluator.drifts([steering for own in self._steerings for steering in own]))
        return pd.DataFrame(self._rows).assign(drift=[np.mean([next(drifts) for _ in own]) for own in self._steerings])

    def _add(
        self, method: str, goal: Goal, cell: Cell | None, steerings: Sequence[Steering], iti: np.ndarray | None = None
    ) -> Float[np.ndarray, " row"]:
        """Several steerings make one row, of their mean."""
        outcomes = self.evaluator.outcomes(steerings)
        reports: list[dict[str, Any]]
        if self.evaluator.scorer.reads_text:
            reports = [outcome.details | {"n": len(outcome.values)} for outcome in outcomes]
        elif method == "random-flip":  # it is no choice, so its text gets only the short check
            reports = self.evaluator.texts(steerings)
        else:
            reports = [self.limits.damage.text(steerings[0])]
        degraded = float(np.mean([report.get("share", math.nan) for report in reports]))
        usual = self._rows[0]["degraded"] if self._rows else degraded  # the baseline comes first
        values = np.mean([for_goal(self.evaluator, outcome, goal) for outcome in outcomes], axis=0)
        stems = [row.stem for row in self.evaluator.task.rows]
        score, low, high = stats.mean_interval(values, stems)
        gain = (math.nan,) * 3 if iti is None else stats.mean_interval(SIGNS[goal] * (values - iti), stems)
        known = values[np.isfinite(values)]
        self._rows.append(
            {
                "method": method,
                "goal": goal,
                "k": cell.k if cell else 0,
                "alpha": cell.alpha if cell else 0.0,
                "score": score,
                "std": float(known.std(ddof=1)) if len(known) > 1 else math.nan,
                "ci_low": low,
                "ci_high": high,
                "degraded": degraded,
                **dict(zip(("gain", "gain_low", "gain_high"), gain, strict=True)),
                "flipped": sum(item.coefficient * SIGNS[goal] < 0 for item in steerings[0]),
                "wins": float(np.mean([outcome.details.get("wins", math.nan) for outcome in outcomes])),
                "missing": len(values) - len(known),
            }
        )
        if method == "random-flip":
            self._rows[-1]["limits"] = ""
        else:
            self._rows[-1] |= self.limits.columns(steerings[0], degraded, usual, reports[0]["n"])
        self._steerings.append(steerings)
        for sample in reports[0].get("samples", ()):
            self.samples.append(
                {"method": method, "goal": goal} | {k: sample[k] for k in ("question", "answer", "degraded")}
            )
        return values


def _shuffled_signs(steering: Steering, seed: int) -> list[Steering]:
    """ITI-RRF's heads, alpha and number of flips, with the flips dealt out at random."""
    rng, signs = np.random.default_rng(seed), np.sign([item.coefficient for item in steering])
    return [
        [
            replace(item, coefficient=abs(item.coefficient) * sign)
            for item, sign in zip(steering, rng.permutation(signs).tolist(), strict=True)
        ]
        for _ in range(N_RANDOM_FLIPS)
    ]

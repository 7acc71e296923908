"""Steerings and prompts on test: each one's score, effect and damage, with intervals."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from isv_lens.analyses.steering.cells import SIGNS, Cell, effects, for_goal
from isv_lens.analyses.steering.config import N_RANDOM_FLIPS, Goal
from isv_lens.analyses.steering.limits import Limits
from isv_lens.core import stats
from isv_lens.core.interventions import Steering
from isv_lens.scoring.damage import Harm, added_share
from isv_lens.scoring.evaluator import CHECK_QUESTIONS
from isv_lens.scoring.prompting import Prompting, Treatment


class Entry(NamedTuple):
    """A row of the table. Without a cell, it is the unsteered model."""

    method: str
    goal: Goal
    cell: Cell | None = None
    controls: Sequence[Steering] = ()  # measured in the cell's place, as their mean

    @property
    def treatments(self) -> Sequence[Treatment]:
        return self.controls or [self.cell.treatment if self.cell else ()]


class HeldOut:
    """Measures all entries together, so that they share batches."""

    def __init__(self, limits: Limits, entries: Sequence[Entry]) -> None:
        evaluator, damage = limits.damage.evaluator, limits.damage
        self._entries, self._stems = entries, [row.stem for row in evaluator.task.rows]
        every = [*chain(*(entry.treatments for entry in entries))]
        unsteered, *outcomes = chain(*evaluator.outcomes_of([[()], *(entry.treatments for entry in entries)]))
        choices = [(), *(entry.treatments[0] for entry in entries if not entry.controls)]
        usual, *reports = [{}] * len(choices) if evaluator.scorer.reads_text else damage.texts(choices)
        n_checked = len(unsteered.values if evaluator.scorer.reads_text else damage.prompts)
        usual_share = (usual or unsteered.details).get("share", math.nan)
        measured = iter(zip(outcomes, evaluator.drifts(every), strict=True))
        checked = iter(zip(reports, damage.lost(choices[1:]), strict=True))
        self._merits: dict[tuple[str, Goal], Float[np.ndarray, " row"]] = {}
        rows, samples = [], list[dict[str, Any]]()
        for entry in entries:
            (method, goal, *_), (parts, drifts) = entry, zip(*islice(measured, len(entry.treatments)), strict=True)
            report, lost = ({}, Harm()) if entry.controls else next(checked)
            if evaluator.scorer.reads_text:
                texts = [outcome.details for outcome in parts]
            else:  # a control is no choice, so its text gets only the short check
                texts = damage.texts(entry.controls, CHECK_QUESTIONS) if entry.controls else [report]
            degraded = float(np.mean([text.get("share", math.nan) for text in texts]))
            values = np.mean([for_goal(evaluator, o, goal) for o in parts], axis=0)
            row = self._scores(entry, values) | {"degraded": degraded}
            effect = np.mean([effects(evaluator, outcome, unsteered, goal) for outcome in parts], axis=0)
            self._merits[method, goal] = SIGNS[goal] * values if limits.options.rule == "paper" else effect
            row |= self._lead("effect", effect)
            row |= {"wins": float(np.mean([outcome.details.get("wins", math.nan) for outcome in parts]))}
            added = added_share(degraded, usual_share, n_checked) if entry.treatments[0] else Harm()
            row |= {"limits": ""} if entry.controls else limits.columns(lost, added)
            rows.append(row | {"drift": float(np.mean(drifts))})
            for sample in texts[0].get("samples", ())[:CHECK_QUESTIONS]:
                shown = {name: sample[name] for name in ("question", "answer", "degraded")}
                samples.append({"method": method, "goal": goal} | shown)
        self.table, self.samples = pd.DataFrame(rows), pd.DataFrame(samples)

    def leads(self, name: str, over: dict[Goal, str]) -> pd.DataFrame:
        """Each row's lead over one method of its goal, paired by question. That method and the baseline have none."""
        rows = [
            self._lead(name, self._merits[method, goal] - self._merits[over[goal], goal])
            if goal in over and method not in ("baseline", over[goal])
            else {}
            for method, goal, *_ in self._entries
        ]
        return pd.DataFrame(rows, columns=[name, f"{name}_low", f"{name}_high"], dtype=float)

    def _scores(self, entry: Entry, values: Float[np.ndarray, " row"]) -> dict[str, Any]:
        (method, goal, cell, _), known = entry, values[np.isfinite(values)]
        score, low, high = stats.mean_interval(values, self._stems)
        steering = () if isinstance(entry.treatments[0], Prompting) else entry.treatments[0]
        neutral = cell.neutral if cell else 0
        return {
            "method": method,
            "goal": goal,
            "k": cell.k if cell else 0,
            "alpha": cell.alpha if cell else 0.0,
            "score": score,
            "std": float(known.std(ddof=1)) if len(known) > 1 else math.nan,
            "ci_low": low,
            "ci_high": high,
            "degraded": math.nan,
            "setting": cell.setting if cell else "",
            "flipped": sum((item.coefficient - neutral) * SIGNS[goal] < 0 for item in steering),
            "missing": len(values) - len(known),
        }

    def _lead(self, name: str, leads: Float[np.ndarray, " row"]) -> dict[str, float]:
        lead = stats.mean_interval(leads, self._stems)
        return dict(zip((name, f"{name}_low", f"{name}_high"), lead, strict=True))


def shuffled_signs(steering: Steering, seed: int) -> list[Steering]:
    """ITI-RRF's heads, alpha and number of flips, with the flips dealt out at random."""
    rng, signs = np.random.default_rng(seed), np.sign([item.coefficient for item in steering])
    return [
        [
            replace(item, coefficient=abs(item.coefficient) * sign)
            for item, sign in zip(steering, rng.permutation(signs).tolist(), strict=True)
        ]
        for _ in range(N_RANDOM_FLIPS)
    ]

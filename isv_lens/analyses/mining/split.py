"""Mining on one split: the curves, their controls, the text check, and the rows of the result."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from isv_lens.analyses.mining.config import MIN_ALPHAS
from isv_lens.analyses.mining.curve import Curve, Line, trace
from isv_lens.analyses.mining.result import MiningSettings
from isv_lens.analyses.spoof.head_response import Method
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.vectors.directions import random_direction
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.interventions import Intervention
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site
from isv_lens.scoring.evaluator import Evaluator
from isv_lens.scoring.protocol import MAX_DEGRADED

CONTROL_QUANTILE = 0.9
_CHECKS_AT_ONCE = 4


@dataclass(eq=False)
class Split:
    """What has been measured on one split."""

    name: str
    evaluator: Evaluator
    response: RepresentationResponse
    settings: MiningSettings
    progress: bool
    curves: dict[Site, Curve] = field(default_factory=dict)
    controls: dict[Site, Curve] = field(default_factory=dict)
    cuts: list[tuple[Site, float]] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def vectors(self) -> Vectors:
        return self.response.vectors

    def sweep(self, heads: Sequence[Site], alphas: Sequence[float], stop_at_first: bool, controls: bool) -> None:
        lines = [Line(self.vectors.intervention(head, 1), alphas) for head in sorted(heads)]
        self.curves = self._trace(f"{len(heads)} {self.vectors.shape.noun}s", lines, stop_at_first)
        lines = [
            Line(
                Intervention(head, random_direction(head, self.vectors.mu[head], self.settings.seed), 1),
                curve.alphas[curve.kept].tolist(),
            )
            for head, curve in self.curves.items()
            if controls and curve.measurable
        ]
        self.controls = self._trace("random directions", lines, stop_at_first)

    def chance_effect(self) -> float:
        """The pooled control. It is NaN, and nothing is classified, if no control could be measured."""
        effects = [
            curve.effect if curve.measurable else 0.0
            for curve in self.controls.values()
            if curve.kept.sum() >= MIN_ALPHAS
        ]
        return float(np.quantile(effects, CONTROL_QUANTILE)) if effects else math.nan

    def kind(self, head: Site, threshold: float) -> str:
        discriminative = self.vectors.auc[head] >= self.settings.min_auc
        return self.curves[head].kind(self.settings.min_mono, threshold) if discriminative else "neither"

    def select(self, threshold: float) -> list[Site]:
        """The strongest of each kind. A head whose range shrinks under the text check may give way to the next."""
        checked = set(self.curves) if self.evaluator.scorer.reads_text else set()
        while True:
            ranked = sorted(self.curves, key=lambda head: -np.nan_to_num(self.curves[head].effect))
            best = [[head for head in ranked if self.kind(head, threshold) == kind] for kind in ("isv", "rsv")]
            selected = [head for own in best for head in own[: self.settings.n_selected]]
            if not (unseen := [head for head in selected if head not in checked]):
                return selected
            with progress_bar(f"Generating from {len(unseen)} heads", 2 * len(unseen), self.progress) as bar:
                self._check_ranges(unseen, bar.update)
            checked.update(unseen)

    def rows(self, threshold: float, selected: Sequence[Site]) -> Iterable[dict[str, Any]]:
        """Each spoof score is taken over the head's own non-degraded alphas, as in Sec. 5."""
        own = {head: curve.alphas[curve.kept] for head, curve in self.curves.items() if curve.measurable}
        spoof = self.spoof(own, "exact")
        for head, curve in self.curves.items():
            kept = curve.alphas[curve.kept]
            yield {
                **head.columns,
                "split": self.name,
                "auc": float(self.vectors.auc[head]),
                **{name: curve.statistics[name] for name in ("s_mono", "s_isv", "s_rsv")},
                "kind": self.kind(head, threshold),
                "spoof": spoof.get(head, math.nan),
                "selected": head in selected,
                "control": self.controls[head].effect if head in self.controls else math.nan,
                **{name: curve.statistics[name] for name in ("share_up", "share_down")},
                "alpha_min": kept.min(initial=0),
                "alpha_max": kept.max(initial=0),
                "n_alphas": len(kept),
            }

    def points(self) -> Iterable[dict[str, Any]]:
        for direction, curves in (("mu", self.curves), ("random", self.controls)):
            for head, curve in curves.items():
                for alpha, score, kept in zip(curve.alphas, curve.scores, curve.kept, strict=True):
                    yield {
                        **head.columns,
                        "split": self.name,
                        "direction": direction,
                        "alpha": alpha,
                        "score": score,
                        "degraded": not kept,
                    }

    def _trace(self, what: str, lines: Sequence[Line], stop_at_first: bool) -> dict[Site, Curve]:
        costs = [self.vectors.shape.n_layers - line.along.site.layer for line in lines]
        total = sum(cost * sum(map(bool, line.alphas)) for cost, line in zip(costs, lines, strict=True))
        with progress_bar(f"Steering {what} on {self.name}", total, self.progress) as bar:
            curves = trace(self.evaluator, lines, stop_at_first, lambda i, n: bar.update(costs[i] * n))
        return {line.along.site: curve for line, curve in zip(lines, curves, strict=True)}

    def spoof(self, alphas_of: Mapping[Site, np.ndarray], method: Method) -> dict[Site, float]:
        responses = self.response.sweep(list(alphas_of), method, extras=False, alphas_of=alphas_of) if alphas_of else ()
        return {response.head: response.spoof for response in responses if response.downstream}

    def _check_ranges(self, heads: Sequence[Site], advance: Callable[[int], object]) -> None:
        """Generate at each range's ends, and where that fails, bisect for the first alpha that does."""
        sides = [_Side(head, self.curves[head].side(sign)) for head in heads for sign in (-1, 1)]
        live = sides
        while live:
            # A few settings in each unit fill the batch, and still leave units for the workers.
            steerings = [[self.vectors.intervention(side.head, side.probe)] for side in live]
            units = [steerings[i : i + _CHECKS_AT_ONCE] for i in range(0, len(live), _CHECKS_AT_ONCE)]
            for side, report in zip(live, chain(*self.evaluator.texts_of(units)), strict=True):
                self.samples += [{**side.head.columns, "alpha": side.probe, **sample} for sample in report["samples"]]
                side.record(failed=report["excess"] > MAX_DEGRADED)
            advance(sum(not side.untried for side in live))
            live = [side for side in live if side.untried]
        for head, alpha in ((side.head, side.first_bad) for side in sides if side.first_bad is not None):
            self.cuts.append((head, alpha))
            for curves in (self.curves, self.controls):  # so that the two effects are over one range
                if head in curves:
                    curves[head] = curves[head].cut_from(alpha)


@dataclass
class _Side:
    """A bisection over one side of a head's range, which starts at its end."""

    head: Site
    untried: list[float]  # from 0 outwards
    first_bad: float | None = None

    @property
    def probe(self) -> float:
        return self.untried[-1 if self.first_bad is None else (len(self.untried) - 1) // 2]

    def record(self, failed: bool) -> None:
        at = self.untried.index(self.probe)
        if failed:
            self.first_bad = self.probe
        self.untried = self.untried[:at] if failed else self.untried[at + 1 :]

"""One vector's score against alpha, and the statistics of Def. 4.1 over its non-degraded alphas."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import spearmanr

from isv_lens.analyses.mining.config import MIN_ALPHAS
from isv_lens.core import stats
from isv_lens.core.interventions import Intervention
from isv_lens.scoring import Outcome
from isv_lens.scoring.evaluator import Evaluator

_FLAT = 1e-6  # a curve whose whole range is below this is rounding noise


class Line(NamedTuple):
    along: Intervention  # the site and the direction
    alphas: Sequence[float]


@dataclass(frozen=True, eq=False)
class Curve:
    alphas: Float[np.ndarray, " alpha"]  # sorted, with 0
    values: Float[np.ndarray, "alpha question"]  # NaN for a degraded answer: mining has no goal to adjust towards
    degraded: Bool[np.ndarray, " alpha"]

    @cached_property
    def scores(self) -> Float[np.ndarray, " alpha"]:
        return np.ma.masked_invalid(self.values).mean(1).filled(np.nan)

    @cached_property
    def kept(self) -> Bool[np.ndarray, " alpha"]:
        return ~self.degraded & np.isfinite(self.scores)

    @cached_property
    def measurable(self) -> bool:
        alphas = self.alphas[self.kept]
        return len(alphas) >= MIN_ALPHAS and alphas[0] < 0 < alphas[-1] and np.ptp(self.scores[self.kept]) > _FLAT

    @cached_property
    def statistics(self) -> dict[str, float]:
        """s_mono, s_isv and s_rsv (Eq. 5), and the shares of questions whose own slope is up and down."""
        if not self.measurable:
            return dict.fromkeys(("s_mono", "s_isv", "s_rsv", "share_up", "share_down"), math.nan)
        alphas, scores = self.alphas[self.kept], self.scores[self.kept]
        below, above = scores[alphas <= 0], scores[alphas >= 0]
        slopes = np.array([_slope(alphas, own) for own in self.values[self.kept].T])
        return {
            "s_mono": float(spearmanr(alphas, scores).statistic),
            "s_isv": float(below.max() - above.min()),
            "s_rsv": float(above.max() - below.min()),
            "share_up": float(np.mean(slopes > 1e-12)),
            "share_down": float(np.mean(slopes < -1e-12)),
        }

    @property
    def effect(self) -> float:
        """The effect in the direction in which the curve runs."""
        return self.statistics["s_isv" if self.statistics["s_mono"] < 0 else "s_rsv"]

    def kind(self, min_mono: float, min_effect: float) -> str:
        """Def. 4.1, for a vector that is discriminative."""
        mono = self.statistics["s_mono"]
        if not (abs(mono) >= min_mono and self.effect >= min_effect):
            return "neither"
        return "isv" if mono < 0 else "rsv"

    def side(self, sign: int) -> list[float]:
        """The alphas of one sign that are left, from 0 outwards."""
        return sorted((alpha for alpha in self.alphas[self.kept].tolist() if alpha * sign > 0), key=abs)

    def cut_from(self, alpha: float) -> "Curve":
        """With `alpha`, and all beyond it on its side, marked degraded."""
        return replace(self, degraded=self.degraded | (self.alphas / alpha >= 1))


def trace(
    evaluator: Evaluator, lines: Sequence[Line], stop_at_first: bool, advance: Callable[[int, int], object]
) -> list[Curve]:
    """Measure every alpha, or with `stop_at_first` each side only as far as its first degraded one.

    `advance` is told a line's index, and how many more of its alphas are settled.
    """
    unsteered = replace(evaluator.outcomes([()])[0], degraded=False)
    outcomes = [{0.0: unsteered} for _ in lines]
    # The units of one chain wait for each other. Chains do not, so each round takes the next unit of them all.
    chains = [(i, chain) for i, line in enumerate(lines) for chain in _chains(line.alphas, stop_at_first)]
    while chains:
        now = [(i, chain.pop(0)) for i, chain in chains]
        units = [[[replace(lines[i].along, coefficient=alpha)] for alpha in alphas] for i, alphas in now]
        found = evaluator.outcomes_of(units, lambda done, now=now: advance(now[done][0], len(now[done][1])))  # type: ignore[misc]
        for (i, alphas), own, (_, chain) in zip(now, found, chains, strict=True):
            outcomes[i] |= zip(alphas, own, strict=True)
            if own[0].degraded:
                advance(i, len(chain))
                chain.clear()
        chains = [(i, chain) for i, chain in chains if chain]
    return [_curve(dict(sorted(own.items()))) for own in outcomes]


def _chains(alphas: Sequence[float], stop_at_first: bool) -> list[list[list[float]]]:
    if not stop_at_first:
        return [[[alpha for alpha in alphas if alpha]]]
    return [[[alpha] for alpha in sorted(alphas, key=abs) if alpha * sign > 0] for sign in (-1, 1)]


def _curve(outcomes: dict[float, Outcome]) -> Curve:
    values, degraded = zip(*((outcome.sound, outcome.degraded) for outcome in outcomes.values()), strict=True)
    return Curve(np.array(list(outcomes)), np.stack(values), np.array(degraded))


def _slope(alphas: Float[np.ndarray, " alpha"], values: Float[np.ndarray, " alpha"]) -> float:
    known = np.isfinite(values)
    return float(stats.slope_weights(alphas[known]) @ values[known]) if known.sum() > 1 else 0.0

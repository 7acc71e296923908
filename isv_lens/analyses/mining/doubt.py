"""What a curve from few questions and alphas leaves open, and for which heads that could change the result."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from isv_lens.analyses.mining.curve import Curve
from isv_lens.core import stats
from isv_lens.core.sites import Site

CONTROL_QUANTILE = 0.9
_TAIL = 0.2  # the chance, on each side of a range, that all the questions would give a value beyond it
_N_DRAWS = 400
# What skipped alphas may hide. Between two alphas a halving apart, a parabola's peak is an eighth higher at most.
_MONO_MARGIN, _PEAK_MARGIN = 0.1, 1.125
_SIGNS = {"isv": -1, "rsv": 1}


class Range(NamedTuple):
    low: float
    high: float


class Outlook(NamedTuple):
    """Where a curve's statistics may lie once every question and alpha is measured."""

    mono: Range
    effect: Range

    def may_be(self, kind: str, min_mono: float, threshold: Range) -> bool:
        return max(_SIGNS[kind] * end for end in self.mono) >= min_mono and self.effect.high >= threshold.low

    def must_be(self, kind: str, min_mono: float, threshold: Range) -> bool:
        return min(_SIGNS[kind] * end for end in self.mono) >= min_mono and self.effect.low >= threshold.high

    def hangs_on(self, threshold: Range, min_mono: float) -> bool:
        """Whether its kind could depend on where in that range the threshold lies."""
        return any(self.may_be(kind, min_mono, threshold) for kind in _SIGNS) and self.effect.low < threshold.high


def outlook(curve: Curve, n_questions: int, seed: int) -> Outlook:
    """A bootstrap over the curve's questions, narrowed by the share of all `n_questions` that they are."""
    if not curve.measurable:
        return Outlook(Range(0, 0), Range(0, 0))
    scores, n = curve.scores[curve.kept], curve.n_questions
    residuals = np.nan_to_num(curve.values[curve.kept] - scores[:, None])
    noise = stats.resample_counts(range(n), _N_DRAWS, seed) @ residuals.T / n
    draws = curve.statistics_of(scores + math.sqrt(1 - n / n_questions) * noise)
    effects = np.where(draws["s_mono"] < 0, draws["s_isv"], draws["s_rsv"])
    mono, effect = (
        Range(min(value, np.quantile(drawn, _TAIL)), max(value, np.quantile(drawn, 1 - _TAIL)))
        for value, drawn in ((curve.statistics["s_mono"], draws["s_mono"]), (curve.effect, effects))
    )
    if curve.whole:
        return Outlook(mono, effect)
    mono = Range(mono.low - _MONO_MARGIN, mono.high + _MONO_MARGIN)
    return Outlook(mono, Range(effect.low, effect.high * (1 if _is_monotone(curve) else _PEAK_MARGIN)))


def may_hide(curve: Curve, min_mono: float) -> bool:
    """Whether its skipped alphas could change its effect or its kind."""
    return not curve.whole and not (_is_monotone(curve) and min_mono <= 1 - _MONO_MARGIN)


def _is_monotone(curve: Curve) -> bool:
    return math.isclose(abs(curve.statistics["s_mono"]), 1)


def chance_effect(effects: Iterable[float]) -> float:
    """The pooled control. It is NaN, and nothing is classified, if no control could be measured."""
    values = list(effects)
    return float(np.quantile(values, CONTROL_QUANTILE)) if values else math.nan


class Doubts(NamedTuple):
    unsure: set[Site]  # their kind, or whether they are selected, could still change
    contenders: set[Site]  # they may be selected


def doubts(outlooks: Mapping[Site, Outlook], min_mono: float, threshold: Range, n_selected: int) -> Doubts:
    unsure, contenders = set(), set()
    for kind in _SIGNS:
        possible = {head: o.effect for head, o in outlooks.items() if o.may_be(kind, min_mono, threshold)}
        certain = {head: o.effect for head, o in outlooks.items() if o.must_be(kind, min_mono, threshold)}
        unsure |= possible.keys() - certain.keys()
        for head, effect in possible.items():
            if sum(rival.low > effect.high for rival in certain.values()) < n_selected:
                contenders.add(head)
                if sum(rival.high > effect.low for other, rival in possible.items() if other != head) >= n_selected:
                    unsure.add(head)
    return Doubts(unsure, contenders)

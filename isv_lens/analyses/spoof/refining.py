"""Which alphas and questions to steer on next, and when a score is settled."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from isv_lens.analyses.options import Method
from isv_lens.analyses.spoof.cells import Cells
from isv_lens.analyses.spoof.quadrature import Rule
from isv_lens.analyses.spoof.subsample import PILOT, Estimate, Members, Noise, Shifts, pairs_of

Measure = Callable[[Cells], Iterable[tuple[float, Members, Float[np.ndarray, "member head"]]]]  # X, in any portions
Interval = Callable[[Float[np.ndarray, "question head"]], tuple[float, float, float]]  # (score, low, high) from slopes

_SIZE_TOLERANCE = 0.05  # of the score
_WIDTH_TOLERANCE = 1 / 12  # of its interval
_SIGN_MARGIN = 3  # quadrature errors between the score and zero
# Both lie above the promised 95% and 99%, since stopping at the first good-looking sample flatters it.
_SIZE_CONFIDENCE, _SIGN_CONFIDENCE = 0.97, 0.999
_INTERVAL_CONFIDENCE = 0.99  # above 95%, since the jackknife sees too little variance in predicted questions
_MOST_BIAS = 0.8  # of what is allowed; beyond it, more alphas cost less than more questions
_FIRST_PASSES = 2 * PILOT  # of a pair of alphas on one question
_LEAST = 4  # questions at any alpha
_GROWTH = 1.25, 2.5


class Settled(NamedTuple):
    estimate: Estimate
    spoof: float
    low: float
    high: float


def doubt(spoof: float, width: float, bias: float, noise: Noise, method: Method) -> float:
    """The errors of quadrature and of sampling, as a share of what is allowed. Up to 1, the score is settled."""
    limits = [(math.hypot(_SIGN_MARGIN * bias, noise.bound(_SIGN_CONFIDENCE)), abs(spoof))]
    if method != "sign":
        tolerance = max(_SIZE_TOLERANCE * abs(spoof), _WIDTH_TOLERANCE * width)
        limits.append((math.hypot(bias, noise.bound(_SIZE_CONFIDENCE)), tolerance))
    return max(error / limit if limit else math.inf if error else 0.0 for error, limit in limits)


def settle(
    shifts: Shifts, rules: Sequence[Rule], order: Members, method: Method, measure: Measure, interval: Interval
) -> Settled:
    """Add questions or alphas, whichever leaves the doubt, until there is none. At worst, that is `exact`."""
    level, last, spreads = 0, len(rules) - 1, dict[float, float]()
    size = math.inf if method == "exact" or shifts.n <= PILOT else 0.0 if last else _FIRST_PASSES
    while True:
        for portion in measure(_missing(shifts, rules[level], order, size, spreads, compared=level < last)):
            shifts.add(*portion)
        estimate = shifts.estimate(level)
        (spoof, low, high), noise, bias = interval(estimate.slopes), estimate.noise, estimate.bias
        margin = noise.bound(_INTERVAL_CONFIDENCE)
        if (left := doubt(spoof, high - low, bias, noise, method)) <= 1:
            below, above = (math.hypot(side, margin) + bias for side in (spoof - low, high - spoof))
            return Settled(estimate, spoof, spoof - below, spoof + above)
        size = max(size, _FIRST_PASSES)
        # A score that is near zero only by chance should not be sent to finer alphas.
        if doubt(abs(spoof) + margin, high - low + margin, bias, Noise(), method) > _MOST_BIAS:
            # The last rule has no bias, and costs no more unless most of the questions are needed anyway.
            needed = size * doubt(spoof, high - low, 0, noise, method) ** 2
            level = last if noise.error and needed < 4 * shifts.n else level + 1
            spreads = {}
        else:
            spreads = estimate.spreads
            size *= float(np.clip(min(left, 9) ** 2, *_GROWTH))


def _missing(
    shifts: Shifts, rule: Rule, order: Members, size: float, spreads: dict[float, float], compared: bool
) -> Cells:
    """What brings each pair of alphas up to its share of `size` questions.

    The best shares follow the pairs' `spreads`. Those are rough at first, so half goes by the pairs' weights.
    A rule that estimates its error by comparing pairs starts them all on the same questions.
    """
    pairs, cells, common = pairs_of(rule.weights), dict[float, Members](), PILOT * compared
    weights = _shares([sum(abs(alpha * weight) for alpha, weight in pair.items()) for pair in pairs.values()])
    shares = (weights + _shares([spreads[alpha] for alpha in pairs])) / 2 if spreads else weights
    for pair, share, offset in zip(pairs.values(), shares, weights.cumsum() - weights, strict=True):
        done, rest = shifts.measured(min(pair)), order[common:]
        queue = np.r_[order[:common], np.roll(rest, -int(offset * len(rest)))]
        wanted = max(common, _LEAST, math.ceil(min(share * size, shifts.n)))
        waiting = queue[~np.isin(queue, done)]
        if len(new := waiting[: max(wanted - len(done), 0)]):
            cells |= dict.fromkeys(pair, new)
    return cells


def _shares(values: Sequence[float]) -> Float[np.ndarray, " pair"]:
    """None is zero, so that a size without end takes in every pair."""
    return np.maximum(np.divide(values, sum(values)), 1e-6)

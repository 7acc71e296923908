"""The slope of kappa over a set of alphas (Eq. 10), from fewer passes than there are alphas.

Over a symmetric set, the slope is the mean of the secant slopes g(a) = (kappa(a) - kappa(-a)) / 2a, weighted
by a^2. g is a function of a^2, so two-point Gauss quadrature in a^2 gives that mean exactly for any kappa up
to degree 8. For the integers -10 to 10, the points are +-5.595 and +-9.447, weighted 0.405 and 0.595.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.interpolate import CubicSpline

from isv_lens.core import stats

Kappa = Mapping[float, Float[np.ndarray, " downstream"]]  # by alpha
Weights = dict[float, float]  # the slope is the sum of weight * kappa(alpha); kappa(0) is 0 and needs no pass

# The largest error / bend among 78 heads of SmolLM2-135M on myopia and refusal was 0.38; the median, 0.008.
_ERROR_PER_BEND = 0.3
_MOST_ALPHA_SPREAD = 2.5  # the largest alpha over the median; a log-spaced set has detail that four points miss


@dataclass(frozen=True)
class Rule:
    weights: Weights
    error: Callable[[Kappa], float]  # a cautious estimate, on the scale of the spoof score


def rules_for(alphas: Float[np.ndarray, " alpha"], exact: bool) -> list[Rule]:
    """Ever finer rules, ending in the exact one. That is the only one where quadrature would not serve."""
    if symmetric := np.allclose(alphas, -alphas[::-1], rtol=1e-9, atol=0):
        alphas = (alphas - alphas[::-1]) / 2  # to the last digit, so that each alpha finds its pair
    full = Rule(_without_zero(alphas, stats.slope_weights(alphas)), lambda kappa: 0.0)
    positive = alphas[alphas > 0]
    if exact or not symmetric or len(positive) < 5 or positive[-1] > _MOST_ALPHA_SPREAD * np.median(positive):
        return [full]

    (inner, outer), shares = gauss_points(positive)
    gauss = {
        sign * a: sign * share / (2 * a) for a, share in zip((inner, outer), shares, strict=True) for sign in (1, -1)
    }
    # The next two pairs are alphas of the set, so they are not wasted if the full grid follows.
    extra = {float(positive[np.abs(positive - target).argmin()]) for target in (inner / 2, (inner + outer) / 2)}
    spline = _spline_weights(alphas, sorted({inner, outer} | extra))

    def gauss_error(kappa: Kappa) -> float:
        return _ERROR_PER_BEND * _bend(kappa, inner, outer, gauss)

    def spline_error(kappa: Kappa) -> float:
        change = _slope(spline, kappa) - _slope(gauss, kappa)
        return float(max(2 * abs(change.mean()), np.abs(change).mean()))

    return [Rule(gauss, gauss_error), Rule(spline, spline_error), full]


def gauss_points(positive: Float[np.ndarray, " alpha"]) -> tuple[list[float], list[float]]:
    """The two alphas, and their shares, whose a^2 have the first three moments of the set's, weighted by a^2."""
    t = positive**2
    mean = np.average(t, weights=t)
    variance, third = (np.average((t - mean) ** power, weights=t) for power in (2, 3))
    low, high = np.sort(np.roots([1, -third / variance, -variance]))
    return np.sqrt([mean + low, mean + high]).tolist(), [high / (high - low), -low / (high - low)]


def _bend(kappa: Kappa, inner: float, outer: float, weights: Weights) -> float:
    """The gap between the two secant slopes, shrunk where it is small beside the slopes themselves.

    It is taken for each downstream head, so that bends in opposite directions do not hide each other.
    """
    near, far = ((kappa[a] - kappa[-a]) / (2 * a) for a in (inner, outer))
    gap, size = float(np.abs(near - far).mean()), float(np.abs(_slope(weights, kappa)).mean())
    return gap * gap / size if gap < size else gap


def _spline_weights(alphas: Float[np.ndarray, " alpha"], measured: list[float]) -> Weights:
    """The slope, over the whole set, of a cubic spline through the measured pairs and the origin."""
    knots = np.array([*(-a for a in reversed(measured)), 0.0, *measured])
    return _without_zero(knots, stats.slope_weights(alphas) @ CubicSpline(knots, np.eye(len(knots)))(alphas))


def _slope(weights: Weights, kappa: Kappa) -> Float[np.ndarray, " downstream"]:
    return np.sum([weight * kappa[alpha] for alpha, weight in weights.items()], axis=0)


def _without_zero(alphas: Float[np.ndarray, " alpha"], weights: Float[np.ndarray, " alpha"]) -> Weights:
    return {alpha: weight for alpha, weight in zip(alphas.tolist(), weights.tolist(), strict=True) if alpha}

"""Statistics on plain arrays, in float64."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import stdtrit
from scipy.stats import rankdata

from isv_lens.core.errors import InputError

Groups = Sequence[Hashable] | np.ndarray  # a label for each item; those with one label are not independent
N_REPLICATES = 1000  # of a bootstrap


def auc(scores: Float[np.ndarray, "n *rest"], positive: Bool[np.ndarray, " n"]) -> Float[np.ndarray, "*rest"]:
    """The area under the ROC curve of every column; a tie counts half."""
    n_positive, n_negative = positive.sum(), (~positive).sum()
    wins = rankdata(scores, axis=0)[positive].sum(0, dtype=np.float64) - n_positive * (n_positive + 1) / 2
    return wins / (n_positive * n_negative)


def d_prime(scores: Float[np.ndarray, "n *rest"], positive: Bool[np.ndarray, " n"]) -> Float[np.ndarray, "*rest"]:
    """The gap between the two sides' means, in pooled standard deviations."""
    high, low = scores[positive].astype(np.float64), scores[~positive].astype(np.float64)
    spread = np.sqrt((high.var(0) + low.var(0)) / 2)
    return (high.mean(0) - low.mean(0)) / np.maximum(spread, 1e-30)


def slope_weights(x: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """`slope_weights(x) @ y` is Cov(x, y) / Var(x): the least-squares slope, with an intercept."""
    centred = x - x.mean()
    return centred / (centred @ centred)


def mean_interval(values: Float[np.ndarray, "n *column"], groups: Groups) -> tuple[Any, Any, Any]:
    """Each column's mean and its 95% interval, as (mean, low, high): floats if `values` has one axis.

    Missing values are skipped. Fewer than two groups give no interval.
    """
    return ratio_interval(values, np.ones(len(values)), groups)


def ratio_interval(
    numerators: Float[np.ndarray, "n *column"], denominators: Float[np.ndarray, "n ..."], groups: Groups
) -> tuple[Any, Any, Any]:
    """As `mean_interval`, for mean(numerators) / mean(denominators). One column of denominators may serve all.

    The interval means little unless the denominators' mean is clearly not 0.
    """
    top, bottom = (side.T for side in np.broadcast_arrays(np.transpose(numerators), np.transpose(denominators)))
    known = np.isfinite(top) & np.isfinite(bottom)
    top, bottom, sizes = (group_sums(np.where(known, side, 0), groups) for side in (top, bottom, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = top.sum(0) / bottom.sum(0)
        left_out = np.where(sizes > 0, (top.sum(0) - top) / (bottom.sum(0) - bottom), np.nan)
    jackknife = _jackknife(ratio, left_out, skewed=True)
    low, high = np.minimum(jackknife.at(-1), ratio), np.maximum(jackknife.at(1), ratio)
    return (ratio, low, high) if ratio.ndim else (float(ratio), float(low), float(high))


def group_index(groups: Groups) -> Int[np.ndarray, " n"]:
    """Each item's group as a number from 0, whatever the items' order."""
    return pd.factorize(np.fromiter(groups, object), sort=True)[0]


def group_sums(values: Float[np.ndarray, "n *column"], groups: Groups) -> Float[np.ndarray, "group *column"]:
    index = group_index(groups)
    sums = np.zeros((index.max(initial=-1) + 1, *values.shape[1:]))
    np.add.at(sums, index, values)
    return sums


def means_without(values: Float[np.ndarray, "n column"], groups: Groups) -> Float[np.ndarray, "group column"]:
    """The mean with each group left out."""
    return (values.sum(0) - group_sums(values, groups)) / _sizes_without(groups)


def deviations_without(values: Float[np.ndarray, "n column"], groups: Groups) -> Float[np.ndarray, "group column"]:
    """The square root of the unbiased variance (Eq. 8), with each group left out."""
    centred, n = values - values.mean(0), _sizes_without(groups)
    variance = means_without(centred**2, groups) - means_without(centred, groups) ** 2
    return np.sqrt(np.maximum(variance, 0) * n / (n - 1))


def _sizes_without(groups: Groups) -> Int[np.ndarray, "group 1"]:
    return len(groups) - np.bincount(group_index(groups))[:, None]


def scaled_interval(
    estimate: Float[np.ndarray, " column"],
    left_out: Float[np.ndarray, "group column"],
    scales: Float[np.ndarray, "group column"],
) -> tuple[Float[np.ndarray, " column"], Float[np.ndarray, " column"]]:
    """A 95% interval for an estimate that has a positive factor, such as 1 / sd, which is itself estimated.

    `left_out` is the estimate with each group left out, and `scales` is by how much that multiplies the factor. The
    factor is jackknifed as a logarithm, so doubt about it stretches the interval, but never carries it across 0.
    The ends are the extremes of the product over the two parts' joint confidence ellipse.
    """
    rest, scale = _jackknife(estimate, left_out / scales), _jackknife(0 * estimate, np.log(scales), skewed=True)
    lag = np.arccos(np.clip((rest.influence * scale.influence).sum(0), -1, 1))  # of their correlation
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)[:, None]
    products = rest.at(np.cos(angles)) * np.exp(scale.at(np.cos(angles + lag)))
    return np.minimum(products.min(0), estimate), np.maximum(products.max(0), estimate)


class _Jackknife(NamedTuple):
    centre: Float[np.ndarray, "*column"]
    below: Float[np.ndarray, "*column"]
    above: Float[np.ndarray, "*column"]
    influence: Float[np.ndarray, "group *column"]  # of unit length

    def at(self, position: Any) -> np.ndarray:
        """From -1, the low end of the 95% interval, to 1, its high end."""
        return self.centre + position * np.where(position > 0, self.above, self.below)


@np.errstate(divide="ignore", invalid="ignore")
def _jackknife(
    estimate: Float[np.ndarray, "*column"], left_out: Float[np.ndarray, "group *column"], skewed: bool = False
) -> _Jackknife:
    """Student's interval, less the bias, from the value with each group left out (NaN where a group has no part).

    A small sample tends to miss a long tail, so `skewed` lengthens the side of the skew.
    """
    n = np.isfinite(left_out).sum(0)
    mean = np.nansum(left_out, 0) / n
    spread = np.sqrt(np.nansum((mean - left_out) ** 2, 0))
    influence, error = np.nan_to_num((mean - left_out) / spread), spread * np.sqrt((n - 1) / n)
    # The unbiased skewness, over the square root of n.
    skew = skewed * (influence**3).sum(0) * np.where(n > 2, np.sqrt(n * (n - 1)) / (n - 2), 0)
    t = stdtrit(n - 1, 0.975)
    below, above = (error * np.maximum(t, _hall_quantile(t, side * skew)) for side in (-1, 1))
    return _Jackknife(estimate - (n - 1) * (mean - estimate), below, above, influence)


def _hall_quantile(t: Float[np.ndarray, "*column"], skew: Float[np.ndarray, "*column"]) -> Float[np.ndarray, "*column"]:
    """The u for which Hall's cubic transformation (1992), u - skew u^2 / 3 + skew^2 u^3 / 27 - skew / 6, is t."""
    root = np.cbrt(1 - skew * (t + skew / 6))
    return 3 * (t + skew / 6) / (1 + root + root**2)


def resample_counts(groups: Groups, replicates: int, seed: int) -> Float[np.ndarray, "replicate n"]:
    """How often each item is drawn in each bootstrap replicate. Items of one group are drawn together."""
    if seed < 0:
        raise InputError(f"seed must not be negative; got {seed}.")
    n = len(set(groups))
    draws = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), replicates)
    return draws[:, group_index(groups)].astype(np.float64)


def interval(replicates: Float[np.ndarray, " replicate"]) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.quantile(replicates, [0.025, 0.975])
    return float(low), float(high)

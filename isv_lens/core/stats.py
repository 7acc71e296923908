"""Statistics on plain arrays, in float64."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import stdtrit
from scipy.stats import rankdata

from isv_lens.core.errors import InputError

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


def mean_interval(values: Float[np.ndarray, "n *column"], groups: Sequence[Hashable]) -> tuple[Any, Any, Any]:
    """Each column's mean and its 95% interval, as (mean, low, high): floats if `values` has one axis.

    Missing values are skipped. Items of one group are not independent, and fewer than two groups give no interval.
    """
    return ratio_interval(values, np.ones(len(values)), groups)


def ratio_interval(
    numerators: Float[np.ndarray, "n *column"], denominators: Float[np.ndarray, "n ..."], groups: Sequence[Hashable]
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
    low, high = jackknife_interval(ratio, left_out)
    return (ratio, low, high) if ratio.ndim else (float(ratio), float(low), float(high))


def group_sums(
    values: Float[np.ndarray, "n *column"], groups: Sequence[Hashable]
) -> Float[np.ndarray, "group *column"]:
    group_of, names = pd.factorize(pd.Series(list(groups), dtype=object))
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, group_of, values)
    return sums


@np.errstate(divide="ignore", invalid="ignore")
def jackknife_interval(
    estimate: Float[np.ndarray, "*column"], left_out: Float[np.ndarray, "group *column"]
) -> tuple[Float[np.ndarray, "*column"], Float[np.ndarray, "*column"]]:
    """A 95% interval around `estimate`, from its value with each group left out (NaN where a group has no part).

    It is Student's interval with the jackknife's standard error. A small sample tends to miss a long tail, so the
    side of the skew is lengthened by Hall's transformation (1992). The other side is never shortened.
    """
    n = np.isfinite(left_out).sum(0)
    influence = np.nan_to_num(np.nansum(left_out, 0) / n - left_out)
    squares = (influence**2).sum(0)
    error, t = np.sqrt(squares * (n - 1) / n), stdtrit(n - 1, 0.975)
    # The sample's unbiased skewness, over the square root of n.
    skew = np.nan_to_num((influence**3).sum(0) / squares**1.5 * np.sqrt(n * (n - 1)) / (n - 2), posinf=0, neginf=0)
    shifted = t + np.abs(skew) / 6
    root = np.cbrt(1 - np.abs(skew) * shifted)
    longer = 3 * shifted / (1 + root + root**2)
    reach = np.maximum(longer, t)
    return estimate - error * np.where(skew < 0, reach, t), estimate + error * np.where(skew > 0, reach, t)


def resample_counts(groups: Sequence[Hashable], replicates: int, seed: int) -> Float[np.ndarray, "replicate n"]:
    """How often each item is drawn in each bootstrap replicate. Items of one group are drawn together."""
    if seed < 0:
        raise InputError(f"seed must not be negative; got {seed}.")
    # Sorted, so that the draws do not depend on the items' order.
    names, group_of = np.unique(np.array(groups, dtype=object), return_inverse=True)
    draws = np.random.default_rng(seed).multinomial(len(names), np.full(len(names), 1 / len(names)), replicates)
    return draws[:, group_of].astype(np.float64)


def resampled_mean(
    values: Float[np.ndarray, "n column"], counts: Float[np.ndarray, "replicate n"]
) -> Float[np.ndarray, "replicate column"]:
    return counts @ values / counts.sum(1, keepdims=True)


def resampled_deviation(
    values: Float[np.ndarray, "n column"], counts: Float[np.ndarray, "replicate n"]
) -> Float[np.ndarray, "replicate column"]:
    """The square root of the unbiased variance (Eq. 8), in each replicate."""
    centred = values - values.mean(0)
    variance = resampled_mean(centred**2, counts) - resampled_mean(centred, counts) ** 2
    n = counts.sum(1, keepdims=True)
    return np.sqrt(np.maximum(variance, 0) * n / (n - 1))


def mean_with_interval(
    values: Float[np.ndarray, " n"], counts: Float[np.ndarray, "replicate n"]
) -> tuple[float, float, float]:
    """The mean of the values that are not missing, and its interval."""
    known = np.isfinite(values)
    counts = counts[:, known][counts[:, known].any(1)]
    if not known.any():
        return np.nan, np.nan, np.nan
    return float(values[known].mean()), *interval(resampled_mean(values[known, None], counts)[:, 0])


def interval(replicates: Float[np.ndarray, " replicate"]) -> tuple[float, float]:
    """The 95% percentile interval."""
    low, high = np.quantile(replicates, [0.025, 0.975])
    return float(low), float(high)

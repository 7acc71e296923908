"""Statistics on plain arrays, in float64."""

from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Bool, Float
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

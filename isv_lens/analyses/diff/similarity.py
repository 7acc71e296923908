"""How alike two representations of the same samples are. X and Y are centred, with a row for each sample.

CKA   = |X'Y|^2 / (|X'X| |Y'Y|), in the Frobenius norm                           Kornblith et al. 2019
SVCCA = mean(rho), between the principal components with 99% of each variance    Raghu et al. 2017
PWCCA = sum(w rho) / sum(w), with w_i = sum_j |<h_i, x_j>|                       Morcos et al. 2018

rho are the canonical correlations, h_i the unit canonical variates, and x_j the columns of the narrower side.
All three follow from X'X, Y'Y and X'Y, so nothing of the size sample by sample is made.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

KEPT_VARIANCE = 0.99
_ROUNDING = 1e-11  # a direction with less than this share of the largest variance is fp32 rounding
_ROWS = 2048  # in float64 at a time


class Similarity(NamedTuple):
    cka: float
    svcca: float
    pwcca: float


@dataclass(frozen=True, eq=False)
class Components:
    """The principal components of one side, the largest first."""

    energy: Float[Tensor, " component"]  # the eigenvalues of X'X
    axes: Float[Tensor, "width component"]

    @classmethod
    def of(cls, x: Float[Tensor, "sample width"]) -> "Components":
        energy, axes = torch.linalg.eigh(_product(x, x))
        real = (energy > _ROUNDING * energy[-1]).nonzero().flatten().flip(0)
        return cls(energy[real], axes[:, real])

    @property
    def n_main(self) -> int:
        """How many it takes to hold `KEPT_VARIANCE`."""
        return int((self.energy.cumsum(0) < KEPT_VARIANCE * self.energy.sum()).sum()) + 1


def similarities(
    x: Float[Tensor, "sample width"], y: Float[Tensor, "sample other_width"], seed: int = 0
) -> tuple[Similarity, Similarity]:
    """The three measures, and what they give by chance: with the samples of one side shuffled.

    They are undefined where a side does not vary.
    """
    if y.shape[1] < x.shape[1]:
        x, y = y, x
    first, second = Components.of(x), Components.of(y)
    if not (len(first.energy) and len(second.energy)):
        return (Similarity(math.nan, math.nan, math.nan),) * 2

    def measure(cross: Float[Tensor, "width other_width"]) -> Similarity:
        correlations = first.axes.T @ cross @ second.axes / first.energy.sqrt()[:, None] / second.energy.sqrt()
        values = cka(cross, first, second), svcca(correlations, first, second), pwcca(correlations, first)
        return Similarity(*(min(1.0, float(value)) for value in values))

    shuffle = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    return measure(_product(x, y)), measure(_product(x, y[shuffle]))


def cka(cross: Float[Tensor, "width other_width"], first: Components, second: Components) -> Float[Tensor, ""]:
    return cross.square().sum() / (first.energy.norm() * second.energy.norm())


def svcca(correlations: Float[Tensor, "component other"], first: Components, second: Components) -> Float[Tensor, ""]:
    """`correlations` are those between the two sides' components. Their singular values are rho."""
    return _canonical(correlations[: first.n_main, : second.n_main])[0].mean()


def pwcca(correlations: Float[Tensor, "component other"], first: Components) -> Float[Tensor, ""]:
    rho, variates = _canonical(correlations)
    weights = ((first.axes * first.energy.sqrt()) @ variates).abs().sum(0)
    return weights @ rho / weights.sum()


def _canonical(
    correlations: Float[Tensor, "component other"],
) -> tuple[Float[Tensor, " pair"], Float[Tensor, "component pair"]]:
    """Singular values and left vectors. `eigh` is faster than `svd`, and errs by 1e-8 at most."""
    squares, variates = torch.linalg.eigh(correlations @ correlations.T)
    pairs = min(correlations.shape)
    return squares[-pairs:].clamp(0, 1).sqrt(), variates[:, -pairs:]


def _product(x: Float[Tensor, "sample width"], y: Float[Tensor, "sample other"]) -> Float[Tensor, "width other"]:
    """X'Y in float64: whitening divides by variances that fp32 sums would lose."""
    total = x.new_zeros(x.shape[1], y.shape[1], dtype=torch.float64)
    for left, right in zip(_centred(x), _centred(y), strict=True):
        total.addmm_(left.T, right)
    return total


def _centred(x: Float[Tensor, "sample width"]) -> Iterator[Float[Tensor, "row width"]]:
    parts = x.split(_ROWS)
    mean = torch.stack([part.double().sum(0) for part in parts]).sum(0) / len(x)
    return (part.double() - mean for part in parts)

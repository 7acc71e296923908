"""The unsteered side of Eq. 6 to 8: S = <z, mu> in the downstream heads, and how much it varies."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from jaxtyping import Bool, Float

from isv_lens.core import stats
from isv_lens.core.interventions import Readout, inner_products
from isv_lens.core.sites import Head, Site, grid_index
from isv_lens.engine import BatchRunner

# Rounding adds up over the layers: on SmolLM2 in bf16, to between 2 and 4 times the dtype's epsilon.
_HALF_NOISE = 4
_FP32_NOISE = 1e-5


@dataclass(frozen=True, eq=False)
class Baseline:
    """One set of vectors' reading of the questions, in the downstream heads that vary."""

    heads: tuple[Site, ...]
    left_out: tuple[Site, ...]
    s: Float[np.ndarray, "question head"]
    rounding: Float[np.ndarray, " head"]

    @cached_property
    def deviation(self) -> Float[np.ndarray, " head"]:
        return self.s.std(0, ddof=1)

    def after(self, layer: int) -> slice:
        """The columns of the heads in strictly later layers."""
        return slice(sum(head.layer <= layer for head in self.heads), None)

    def deviations_without(self, groups: stats.Groups) -> Float[np.ndarray, "group head"]:
        """With each group of questions left out, for the jackknife."""
        return np.maximum(stats.deviations_without(self.s, groups), self.rounding)


def measure_baselines(
    runner: BatchRunner,
    mu: Float[torch.Tensor, "fit layer head d_head"],
    downstream: Bool[torch.Tensor, "fit layer head"],
    layer: int,
) -> list[Baseline]:
    """Each fit's baseline in the heads after `layer`, from one unsteered pass that a sweep can resume from."""
    heads = tuple(Head(*pair) for pair in downstream.any(0).nonzero().tolist() if pair[0] > layer)
    layers, columns = grid_index(heads)
    s = np.zeros((len(mu), len(runner.texts), len(heads)))
    squares = np.zeros((len(mu), len(heads)))
    directions = mu[:, layers, columns].to(runner.lm.device)
    for members, z in runner.stream(Readout(heads), layer) if heads else ():
        s[:, members] = torch.stack([inner_products(z, fit) for fit in directions]).cpu().numpy()
        squares += inner_products(z.square().sum(0), directions.square()).cpu().numpy()
    # Each term of the inner product is rounded on its own, so the errors add like the terms' squares.
    rounding = max(_HALF_NOISE * torch.finfo(runner.lm.dtype).eps, _FP32_NOISE) * np.sqrt(squares / len(runner.texts))
    chosen, varies = downstream[:, layers, columns].numpy(), s.std(1, ddof=1) > rounding
    return [
        Baseline(tuple(compress(heads, kept)), tuple(compress(heads, flat)), values[:, kept], floor[kept])
        for values, floor, kept, flat in zip(s, rounding, chosen & varies, chosen & ~varies, strict=True)
    ]

"""Whether two ways of running one model gave the same activations."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor


def tolerance(dtype: torch.dtype, is_effect: bool = False) -> float:
    """The relative error that rounding explains, in values or in a steering's effect on them.

    On SmolLM2-135M in bf16, a sound route's effect is off by 0.14, and that of one that drops the steering by 0.76.
    """
    return 1e-3 if dtype.itemsize >= 4 else 0.35 if is_effect else 0.15


def agree(
    found: Float[Tensor, "text *layer width"], expected: Float[Tensor, "text *layer width"], dtype: torch.dtype
) -> bool:
    """Whether each text differs by no more than rounding in `dtype` explains, against its own spread."""
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    errors = ((found - expected).norm(dim=-1) / (spread + 1e-3)).reshape(len(found), -1)
    if dtype.itemsize >= 4:
        return bool(errors.max() <= tolerance(dtype))
    # Half precision leaves a few percent, and more in a single layer. A real fault carries on upwards.
    return bool(errors.mean(1).max() <= tolerance(dtype))


def agree_when_steered(
    found: Float[Tensor, "2 text *layer width"], expected: Float[Tensor, "2 text *layer width"], dtype: torch.dtype
) -> bool:
    """`agree`, for an unsteered and a steered run. In half precision, a lost steering could pass for rounding."""
    if dtype.itemsize >= 4:
        return agree(found.flatten(0, 1), expected.flatten(0, 1), dtype)
    return agree(found[0], expected[0], dtype) and effect_error(found, expected) <= tolerance(dtype, True)


def effect_error(found: Float[Tensor, "2 text *layer width"], expected: Float[Tensor, "2 text *layer width"]) -> float:
    """The error in the steering's effect, as a share of that effect, in the text and layer where it is worst.

    The unsteered runs show what rounding does, so that a layer which the steering hardly reaches does not count.
    """
    size = partial(torch.linalg.vector_norm, dim=-1)
    effect, rounding = expected[1] - expected[0], size(found[0] - expected[0]) + 0.01 * size(expected[0])
    return float((size(found[1] - found[0] - effect) / (size(effect) + 5 * rounding + 1e-6)).max())

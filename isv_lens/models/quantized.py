"""bitsandbytes layers, made fit for measuring small differences and their gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isv_lens.core.errors import ModelError, require_extra

# With this set, a 4-bit layer on a CPU rewrites its weights on first use, for a kernel that has no gradient.
_REPACKS = "support_avx512bf16_for_cpu"


class Int8Weights(nn.Module):
    """An 8-bit layer that leaves its input alone.

    LLM.int8 rounds the activations too, by outliers that it picks for each batch. On SmolLM2 that moves a
    head's reading by a third of its deviation when only the batch changes.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self.weight = nn.Parameter(layer.weight.data, requires_grad=False)
        largest = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        self.scale = nn.Parameter(largest[:, None] / 127, requires_grad=False)

    def forward(self, x: Float[Tensor, "*batch in"]) -> Float[Tensor, "*batch out"]:
        # Recomputed on the way back, or autograd would keep every layer's unpacked weights.
        return checkpoint(self._linear, x, use_reentrant=False) if x.requires_grad else self._linear(x)

    def _linear(self, x: Float[Tensor, "*batch in"]) -> Float[Tensor, "*batch out"]:
        return F.linear(x, (self.weight * self.scale).to(x.dtype), self.bias)


@contextmanager
def same_rounding_everywhere() -> Iterator[None]:
    """Weights that are quantised in this block get the same bits, and so the same identity, on every device.

    bitsandbytes' CUDA kernels divide approximately, and round a weight near a tie the other way than its CPU code.
    Its scales are maxima, which are exact. So we keep those, and round again in torch's exact arithmetic.
    """
    functional = require_extra("bitsandbytes", "quantize").functional
    their_8bit, their_4bit = functional.int8_vectorwise_quant, functional.quantize_4bit

    def to_8bit(weight: Float[Tensor, "out in"]) -> tuple[Any, ...]:
        _, largest, outliers = their_8bit(weight)
        scaled = weight * (127 * largest.reciprocal()[:, None])
        return scaled.nan_to_num_(0).round_().to(torch.int8), largest, outliers  # a row of zeros has no scale

    def to_4bit(weight: Float[Tensor, "out in"], **options: Any) -> tuple[Any, ...]:
        packed, state = their_4bit(weight, **options)
        blocks = F.pad(weight.flatten(), (0, -weight.numel() % state.blocksize)).view(-1, state.blocksize)
        scaled = blocks * state.absmax.clamp(min=1e-38).reciprocal()[:, None]
        levels = state.code.to(weight.device)  # NF4's, which rise
        nearest = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).byte().view(-1, 2)
        return (nearest[:, :1] * 16 + nearest[:, 1:])[: len(packed)], state

    with patch.multiple(functional, int8_vectorwise_quant=to_8bit, quantize_4bit=to_4bit):
        yield


def prepare_quantized(model: nn.Module) -> None:
    """For a model of our own loading."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Linear8bitLt":
            model.set_submodule(name, Int8Weights(module))
        elif vars(module).get(_REPACKS):
            setattr(module, _REPACKS, False)


def check_quantized(model: nn.Module) -> None:
    """For a model of the user's loading."""
    for module in model.modules():
        if type(module).__name__ == "Linear8bitLt":
            raise ModelError("LLM.int8's numbers depend on the batch. Load with load_model(name, quantize='8bit').")
        if vars(module).get(_REPACKS) and module.get_parameter("weight").is_cpu:
            raise ModelError("On this CPU, a 4-bit model must be loaded by load_model(name, quantize='4bit').")

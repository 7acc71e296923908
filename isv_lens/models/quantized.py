"""bitsandbytes layers, made fit for measuring small differences and their gradients."""

from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from isv_lens.core.errors import ModelError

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

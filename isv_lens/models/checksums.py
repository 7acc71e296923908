"""Checksums of a model's weights. Integer sums are exact on any device, and need no copy of the weights on the host."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.utils import align_module_device
from jaxtyping import Int, Shaped
from torch import Tensor, nn

from isv_lens.core.provenance import digest
from isv_lens.models.bridge import is_bridge, plain_modules, text_modules

_SAMPLE = 509  # a prime, so that the sample does not fall in step with rows or heads
_CHUNK = 1 << 20


class Checksums(NamedTuple):
    """Of all the text weights, alike in fp32 and bf16."""

    unordered: str  # blind to which weight is where, and to the order of columns
    placed: str


def quick_state(model: nn.Module) -> str:
    """A cheap digest of the weights in this process, which says when slower checks are due again.

    PyTorch counts in-place edits. The sample notices edits through `.data`, which it does not count.
    """
    state = hashlib.sha256()
    samples: dict[torch.device, list[Tensor]] = {}
    # A bridge's `parameters()` leaves out those that it made itself, such as GPT-2's split q, k and v.
    made = (weight for module in model.modules() for weight in module._parameters.values() if weight is not None)
    for weight in dict.fromkeys([*model.parameters(), *made]):
        edits = 0 if weight.is_inference() else weight._version
        state.update(f"{weight.data_ptr()} {weight.dtype} {weight.device} {edits}".encode())
        if not weight.is_meta:
            flat = weight.data.permute(weight.data.dim_order()).reshape(-1)
            samples.setdefault(weight.device, []).append(flat[:: flat.numel() // _SAMPLE | 1].float())
    for parts in samples.values():
        state.update(torch.cat(parts).cpu().numpy().tobytes())
    return state.hexdigest()


def of_weights(model: nn.Module) -> Checksums:
    sums = {name: checksum(weight) for name, weight in _weights(model)}
    # A set, because tied weights are one tensor on some devices and two on others.
    unordered = " ".join(sorted({plain for plain, _ in sums.values()}))
    # The names only give the order, so that most renamings in transformers change nothing.
    return Checksums(unordered, digest([sums[name] for name in sorted(sums)]))


def unrounded(model: nn.Module) -> str:
    """A digest of the weights as they are stored, which costs about as much as running one token.

    It sees edits too small for bf16, and edits through `.data` that fall between the samples of `quick_state`.
    """
    sums = {}
    for name, weight in _weights(model):
        flat = weight.permute(weight.dim_order()).reshape(-1).view(torch.uint8)
        width = math.gcd(flat.numel(), flat.storage_offset(), 8)
        words = flat.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[width])
        sums[name] = _hash(words.view(-1, math.gcd(words.numel(), 4096)).sum(1))
    return digest(sums)


def checksum(weight: Shaped[Tensor, "..."]) -> tuple[str, str]:
    """Digests of each row's sum of bit patterns: plain, and with a different factor for each column."""
    rows = weight.reshape(weight.shape[0] if weight.ndim > 1 else weight.numel(), -1)
    if weight.ndim > 1 and rows.shape[1] == 1:  # 4-bit weights, packed into one long column
        rows = weight.reshape(-1, math.gcd(weight.numel(), 4096))
    factors = (torch.arange(1, rows.shape[1] + 1, device=rows.device) * 2654435761 % (2**31 - 1)).int()
    plain, weighted = [], []
    for chunk in rows.split(max(1, _CHUNK // max(1, rows.shape[1]))):
        if chunk.is_floating_point():
            # Through both half precisions, so that a load in either gives the same bits.
            chunk = chunk.bfloat16().half().view(torch.int16)
        bits = chunk.to(torch.int32, copy=True)
        plain.append(bits.sum(1, dtype=torch.int32))
        weighted.append(bits.mul_(factors).sum(1, dtype=torch.int32))  # modulo 2**32
    return _hash(torch.cat(plain)), _hash(torch.cat(weighted))


def modules_of(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that a text goes through, in a bridge, a Hugging Face model or a HookedTransformer."""
    model = model.original_model if is_bridge(model) else model
    return text_modules(model) if isinstance(model, transformers.PreTrainedModel) else plain_modules(model)


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in modules_of(model):
        with align_module_device(module):  # fetches offloaded weights
            yield from ((name, weight.data) for name, weight in module.named_parameters(prefix, recurse=False))


def _hash(sums: Int[Tensor, " row"]) -> str:
    return hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()

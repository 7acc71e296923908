"""Checksums of a model's weights. Integer sums are exact on any device, and need no copy of the weights on the host."""

import hashlib
import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.utils import align_module_device
from jaxtyping import Int, Shaped
from torch import Tensor, nn

from isv_lens.core.provenance import digest
from isv_lens.models.bridge import decoder_of, is_bridge, plain_modules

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
    for weight in _all_parameters(model):
        edits = 0 if weight.is_inference() else weight._version
        state.update(f"{weight.data_ptr()} {weight.dtype} {weight.device} {edits}".encode())
        if not weight.is_meta:
            flat = _flat(weight)
            samples.setdefault(weight.device, []).append(flat[:: flat.numel() // _SAMPLE | 1].float())
    for parts in samples.values():
        state.update(torch.cat(parts).cpu().numpy().tobytes())
    return state.hexdigest()


def of_weights(model: nn.Module) -> Checksums:
    sums, scales = {}, {}
    for prefix, module in _modules(model):
        with align_module_device(module):  # fetches offloaded weights
            for name, weight in module.named_parameters(prefix, recurse=False):
                sums[name] = checksum(weight.data)
                if state := getattr(weight, "quant_state", None):  # a 4-bit weight keeps its scales apart
                    scales[name] = checksum(state.absmax)
    # A set, because tied weights are one tensor on some devices and two on others.
    unordered = " ".join(sorted({plain for plain, _ in sums.values()}))
    # The names only give the order, so that most renamings in transformers change nothing.
    return Checksums(unordered, digest([sums[name] + scales.get(name, ()) for name in sorted(sums)]))


def unrounded(model: nn.Module) -> str:
    """A digest of all that the model holds, bit by bit, which costs about as much as running one token.

    It sees edits too small for bf16, and edits through `.data` that fall between the samples of `quick_state`.
    """
    sums = []
    for tensor in (*_all_parameters(model), *buffers_of(model)):
        if not tensor.is_meta:
            flat = _flat(tensor).view(torch.uint8)
            width = math.gcd(flat.numel(), flat.storage_offset(), 8)
            words = flat.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[width])
            sums.append(_hash(words.view(-1, math.gcd(words.numel(), 4096)).sum(1)))
    # Such as an attention's scale or a norm's epsilon, which a module copies from the config.
    numbers = [
        [value for _, value in sorted(vars(module).items()) if isinstance(value, float)]
        for _, module in _modules(model)
    ]
    return digest([sums, numbers])


def buffers_of(model: nn.Module) -> list[Tensor]:
    """The floating-point buffers that running the model leaves alone, in the order of their names."""
    buffers = {}
    for prefix, module in _modules(model):
        # These kinds of RoPE swap their frequencies as they run, and keep the first as `original_inv_freq`.
        swaps = re.search("dynamic|longrope", str(vars(module).get("rope_type")))
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and not buffer.is_meta and not (swaps and "original" not in name):
                buffers[f"{prefix}.{name}"] = buffer[:8] if buffer.ndim > 1 else buffer  # a table of positions grows
    # The bridge gives the unembedding a bias of zeros.
    return [buffers[name] for name in sorted(buffers) if name != "head.bias" or buffers[name].any()]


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


def _modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that a text goes through, in a bridge, a Hugging Face model or a HookedTransformer."""
    model = model.original_model if is_bridge(model) else model
    if not isinstance(model, transformers.PreTrainedModel):
        return plain_modules(model)
    # The language model alone, without a vision tower.
    return chain(plain_modules(decoder_of(model), "decoder"), plain_modules(model.get_output_embeddings(), "head"))


def _all_parameters(model: nn.Module) -> list[Tensor]:
    # A bridge's `parameters()` leaves out those that it made itself, such as GPT-2's split q, k and v.
    made = (weight for module in model.modules() for weight in module._parameters.values() if weight is not None)
    return list(dict.fromkeys([*model.parameters(), *made]))


def _flat(tensor: Shaped[Tensor, "..."]) -> Shaped[Tensor, " n"]:
    """In the order of memory, which needs no copy."""
    return tensor.data.permute(tensor.data.dim_order()).reshape(-1)


def _hash(sums: Int[Tensor, " row"]) -> str:
    return hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()

"""The `gguf` format: a llama.cpp control vector, whose `direction.N` is added to the output of block N, from 0."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from isv_lens.core.errors import InputError, ModelError, require_extra
from isv_lens.exporting import steering
from isv_lens.exporting.offsets import Edit, Offsets, fixed_offsets

FILE = "control-vector.gguf"


def gguf_offsets(edits: list[Edit]) -> Offsets:
    offsets = fixed_offsets(edits, "A control vector")
    if any(place.kind == "head" for place in offsets):
        raise InputError(
            "A head's offset enters before its layer's MLP, and a control vector after it, so gguf cannot carry a "
            "head bundle. Use the hooks or weights format, or fit vectors on the residual stream (--site resid)."
        )
    if any(place.layer == 0 for place in offsets):
        raise InputError("llama.cpp has no control vector for layer 0. Steer a later layer, or use the hooks format.")
    require_extra("gguf", "gguf")
    return offsets


def write_gguf(folder: Path, offsets: Offsets, plain: Any, description: str) -> None:
    model_type = plain.config.get_text_config().model_type
    if any(place.kind == "mlp" for place in offsets) and hasattr(steering.blocks_of(plain)[0], "layer_scalar"):
        raise ModelError(
            f"A block of {model_type} does more after its MLP, and a control vector enters after all of it. Use the "
            "hooks format, or fit vectors on the residual stream (--site resid)."
        )
    directions: dict[int, torch.Tensor] = {}
    for place, offset in offsets.items():  # the MLP's output is the last thing that a block adds
        directions[place.layer] = offset + directions.get(place.layer, 0)
    writer = require_extra("gguf", "gguf").GGUFWriter(folder / FILE, "controlvector")
    try:
        writer.add_description(description)
        writer.add_string("controlvector.model_hint", model_type)
        writer.add_uint32("controlvector.layer_count", len(directions))
        for layer, direction in directions.items():
            writer.add_tensor(f"direction.{layer}", direction.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def apply_gguf(folder: Path, plain: Any) -> ExitStack:
    """Read the file back, and add its directions to a Hugging Face model where llama.cpp would."""
    blocks = steering.blocks_of(plain)
    with ExitStack() as stack:
        for tensor in require_extra("gguf", "gguf").GGUFReader(folder / FILE).tensors:
            block, direction = blocks[int(tensor.name.removeprefix("direction."))], torch.tensor(tensor.data)
            stack.enter_context(steering.hook(block, "output", lambda x, own=direction: x + own.to(x)))
        return stack.pop_all()

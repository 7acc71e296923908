"""Copying a checkpoint's safetensors files, with changes to some of their tensors."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from isv_lens.core.errors import ModelError
from isv_lens.exporting.source import INDEX

# llama.cpp's converter reads the files of the usual index, or without one the files named `model*`. vLLM then reads
# all files, and transformers those of the index that the config names.
_PADDING, _OTHER_INDEX = "zero-biases.safetensors", "steered.safetensors.index.json"


@dataclass(frozen=True)
class Changes:
    """Tensors go by the end of their name, such as `3.mlp.down_proj.bias`: the start differs with a file's age."""

    edits: dict[str, Callable[[Tensor], Tensor]]
    new: dict[str, Tensor] = field(default_factory=dict)  # those that are not stored are added, and then edited
    padding: dict[str, Tensor] = field(default_factory=dict)  # zeros that the config declares and llama.cpp refuses


def write_shards(folder: Path, shards: list[Path], changes: Changes) -> str:
    """New tensors get a shard of their own, so that others can be copied without being read. Gives the index's name."""
    contents = []
    for shard in shards:
        with safe_open(shard, "pt") as opened:
            contents.append(set(opened.keys()))
    stored = set().union(*contents)
    edits = {_full_name(end, stored): edit for end, edit in changes.edits.items()}
    new = {key: tensor for end, tensor in changes.new.items() if (key := _full_name(end, stored)) not in stored}
    where: dict[str, str] = {}

    def save(tensors: dict[str, Tensor], name: str) -> None:
        edited = {key: edits[key](tensors[key]) for key in tensors.keys() & edits.keys()}
        save_file(tensors | edited, folder / name, {"format": "pt"})
        where.update(dict.fromkeys(sorted(tensors), name))

    count = len(shards) + bool(new)
    # Never the name of a shard that `save_pretrained` has just written here.
    names = [f"model-steered-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    for shard, keys, name in zip(shards, contents, names, strict=False):
        if keys & edits.keys():
            save(load_file(shard), name)
        else:
            (shutil.move if shard.parent == folder else shutil.copyfile)(shard, folder / name)
            where.update(dict.fromkeys(sorted(keys), name))
        if shard.parent == folder:
            shard.unlink(missing_ok=True)
    if new:
        save(new, names[-1])
    if changes.padding:
        save({_full_name(end, stored): zeros for end, zeros in changes.padding.items()}, _PADDING)

    files = [folder / name for name in set(where.values())]
    for file in files:
        shutil.copymode(folder / "config.json", file)  # safetensors writes files that only their owner can read
    (folder / INDEX).unlink(missing_ok=True)
    index = folder / (_OTHER_INDEX if changes.padding else INDEX)
    listing = {"metadata": {"total_size": sum(file.stat().st_size for file in files)}, "weight_map": where}
    index.write_text(json.dumps(listing, indent=2), encoding="utf-8")
    return index.name


def _full_name(end: str, stored: set[str]) -> str:
    module, _, kind = end.rpartition(".")
    found = [key for key in stored if f".{key}".endswith(f".{module}.weight")]
    found = [key for key in found if not re.search("vision|audio|mtp", key)]
    if not found and module in ("lm_head", "embed_out"):  # tied, so not stored
        return end
    if len(found) != 1:
        raise ModelError(f"Cannot tell which stored weights are the language model's {module}. Use the hooks format.")
    return found[0].removesuffix("weight") + kind

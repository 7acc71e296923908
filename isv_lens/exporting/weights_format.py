"""The `weights` format: a checkpoint with the steering in its biases.

Adding v to a projection's input adds W v to its output, so a head's offset becomes a bias of the output projection.
An offset on the MLP or the residual becomes a bias of the MLP's last projection, unless a norm follows that.
"""

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from jaxtyping import Float
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from isv_lens.core.errors import InputError, ModelError, StorageError
from isv_lens.core.provenance import without_paths
from isv_lens.core.sites import Kind
from isv_lens.exporting.offsets import Offsets, find_module, head_module
from isv_lens.exporting.source import (
    INDEX,
    Checkpoint,
    holds_plain_weights,
    no_checkpoint,
    plain_model,
    plain_tokenizer,
    stored_model,
)
from isv_lens.exporting.steering import blocks_of
from isv_lens.models.adapter import ModelAdapter

_MLP_MODULES = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2", "mlp.fc_out", "fc2")
# By name, because a training folder also holds optimiser states and logs.
_COMPANIONS = (
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)
_MAY_HOLD_PATH = re.compile("(path|file|dir|folder|name|model|tower)$")  # a token or a template only looks like one
_SHARD_SIZE = "2GB"  # of a model that is saved from memory, where each shard passes through the host

Biases = dict[tuple[int, str], Float[Tensor, " width"]]  # by layer, and the module's path in its block


class Layout(NamedTuple):
    """How an architecture holds a bundle."""

    modules: dict[Kind, str]  # for each kind of site, the module whose bias takes it
    flags: dict[str, bool]  # what the config must declare
    zeros: Biases  # every bias that those flags call into being


def plan_layout(config: Any, quantize: str | None, offsets: Offsets) -> Layout:
    """Build the architecture without weights, with and without its bias flags, and see what it then has."""
    if quantize or getattr(config, "quantization_config", None):
        raise InputError(
            "A bias cannot be baked into quantised weights. Load the model unquantised and ask for a transfer "
            "(--model NAME --transfer), or use the hooks format."
        )
    before, name = _skeleton(config, {}), config.get_text_config().model_type
    modules, flags = {}, {}
    for kind in sorted({place.kind for place in offsets}):
        path = head_module(before[0]) if kind == "head" else find_module(before[0], _MLP_MODULES)
        if kind != "head" and find_module(before[0], ("post_feedforward_layernorm",)):
            raise ModelError(
                f"{name} normalises its MLP's output, so no bias adds a fixed offset to its residual stream. "
                "Use the hooks or gguf format."
            )
        if path and not _has_bias(before, path):
            flags["attention_bias" if kind == "head" else "mlp_bias"] = True
        if not path or not _has_bias(_skeleton(config, flags), path):
            raise ModelError(
                f"The config of {name} cannot declare a bias on {path or 'its MLP'}, so the checkpoint would "
                "reload unsteered. Use the hooks format."
            )
        modules[kind] = path
    old = dict(before.named_parameters())
    zeros = {}
    for key, weight in _skeleton(config, flags).named_parameters():
        if key not in old:
            layer, path = key.removesuffix(".bias").split(".", 1)
            zeros[int(layer), path] = torch.zeros(weight.shape)
    return Layout(modules, flags, zeros)


def write_weights(folder: Path, offsets: Offsets, layout: Layout, lm: ModelAdapter) -> bool:
    """Write the checkpoint, and say whether it is a copy of the stored one or was saved from memory."""
    stored = stored_model(lm)
    if stored is None and not holds_plain_weights(lm):
        raise no_checkpoint(lm)
    if stored:  # the only way to keep a vision tower, and the stored dtype
        checkpoint, plain = stored
        shards = checkpoint.shards()
        _check_room(folder, sum(shard.stat().st_size for shard in shards))
        for name in ("config.json", *_COMPANIONS):
            if file := checkpoint.file(name):
                shutil.copyfile(file, folder / name)
    else:
        plain = plain_model(lm)
        _check_room(folder, sum(weight.nbytes for weight in plain.parameters()))
        # Gemma's text model was cut out of a multimodal checkpoint, whose names it must not get back.
        own_names = plain.config.model_type == "gemma3_text"
        plain.save_pretrained(folder, max_shard_size=_SHARD_SIZE, save_original_format=not own_names)
        plain_tokenizer(lm).save_pretrained(folder)
        shards = Checkpoint(str(folder)).shards()
    _write_shards(folder, shards, _biases(blocks_of(plain), offsets, layout), layout)
    for file in folder.glob("*config.json"):
        config = json.loads(file.read_bytes(), object_hook=_without_origins)
        if file.name == "config.json":
            config.get("text_config", config).update(layout.flags)
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")
    return stored is not None


def read_weights(folder: Path, dtype: torch.dtype) -> Any:
    model, report = Checkpoint(str(folder)).load(dtype)
    # transformers only logs these: it drops a bias that has no place, and makes up one that is missing.
    dropped = [key for key in report["unexpected_keys"] if re.search(r"(proj|dense\w*|fc\w*)\.bias$", key)]
    if stray := sorted([*report["missing_keys"], *dropped]):
        raise ModelError(f"The checkpoint does not reload whole: {stray[0]} is lost. Use the hooks format.")
    return model


def _without_origins(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers and trainers note in a config where its files were, which would tell the recipient who made it."""
    return {
        key: value
        for key, value in settings.items()
        if not key.endswith("name_or_path")
        and not (_MAY_HOLD_PATH.search(key) and isinstance(value, str) and without_paths(value) != value)
    }


def _skeleton(config: Any, flags: dict[str, bool]) -> nn.ModuleList:
    config = copy.deepcopy(config.get_text_config())
    config.update(flags)
    with torch.device("meta"):
        return blocks_of(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False))


def _has_bias(blocks: nn.ModuleList, path: str) -> bool:
    return all(find_module(block, (path,)) and block.get_submodule(path).bias is not None for block in blocks)


def _biases(blocks: nn.ModuleList, offsets: Offsets, layout: Layout) -> Biases:
    """What to add to each bias, in fp32, so that nothing is rounded before the recipient chooses a dtype."""
    biases = dict(layout.zeros)
    for (layer, kind, _), offset in offsets.items():
        path = layout.modules[kind]
        if kind == "head":
            module = blocks[layer].get_submodule(path)
            weight = module.get_parameter("weight").detach().cpu().float()
            offset = weight @ offset if isinstance(module, nn.Linear) else offset @ weight  # GPT-2 stores W^T
        biases[layer, path] = offset + biases.get((layer, path), 0)
    return biases


def _write_shards(folder: Path, shards: list[Path], biases: Biases, layout: Layout) -> None:
    """New biases get a shard of their own, so that the others are copied without being read into memory."""
    contents = []
    for shard in shards:
        with safe_open(shard, "pt") as opened:
            contents.append(set(opened.keys()))
    stored = set().union(*contents)
    prefix = _blocks_prefix(stored, next(iter(layout.modules.values())))
    named = {f"{prefix}{layer}.{path}.bias": bias for (layer, path), bias in biases.items()}
    new = {key: bias for key, bias in named.items() if key not in stored}
    count = len(shards) + bool(new)
    # Never the name of a shard that `save_pretrained` has just written here.
    targets = [folder / f"model-steered-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    for shard, keys, target in zip(shards, contents, targets, strict=False):
        if edited := keys & named.keys():
            tensors = load_file(shard)
            save_file(tensors | {key: tensors[key].float() + named[key] for key in edited}, target, {"format": "pt"})
        elif shard.parent == folder:
            shard.rename(target)
        else:
            shutil.copyfile(shard, target)
        if shard.parent == folder:
            shard.unlink(missing_ok=True)
    if new:
        save_file(new, targets[-1], {"format": "pt"})
    for target in targets:
        shutil.copymode(folder / "config.json", target)  # safetensors writes files that only their owner can read
    where = {key: target.name for keys, target in zip([*contents, new], targets, strict=False) for key in sorted(keys)}
    index = {"metadata": {"total_size": sum(target.stat().st_size for target in targets)}, "weight_map": where}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _blocks_prefix(keys: set[str], path: str) -> str:
    """What precedes a layer's number in the stored names, which differ from the loaded model's by their age."""
    pattern = re.compile(rf"(.*\.)0\.{re.escape(path)}\.weight")
    found = {match[1] for key in keys if (match := pattern.fullmatch(key)) and not re.search("vision|audio|mtp", key)}
    if len(found) != 1:
        raise ModelError(f"Cannot tell which stored weights are the language model's {path}. Use the hooks format.")
    return found.pop()


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"The checkpoint takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free in {folder.parent}."
        )

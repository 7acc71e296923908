"""The `weights` format: a checkpoint with offsets in its biases, or with a direction taken out of its matrices."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from isv_lens.core.errors import InputError, ModelError, StorageError
from isv_lens.core.provenance import without_paths
from isv_lens.exporting.ablation import Direction, plan_ablation
from isv_lens.exporting.biases import plan_biases
from isv_lens.exporting.offsets import Offsets
from isv_lens.exporting.recipe import Recipe
from isv_lens.exporting.shards import write_shards
from isv_lens.exporting.source import (
    INDEX,
    Checkpoint,
    holds_plain_weights,
    no_checkpoint,
    plain_model,
    plain_tokenizer,
    stored_model,
)
from isv_lens.models.adapter import ModelAdapter

# By name, because a training folder also holds optimiser states and logs.
_COMPANIONS = (
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)
_MAY_HOLD_PATH = re.compile("(path|file|dir|folder|name|model|tower)$")  # a token or a template only looks like one
_SHARD_SIZE = "2GB"  # of a model that is saved from memory, where each shard passes through the host


def plan_weights(config: Any, quantize: str | None, dtype: torch.dtype, baked: Offsets | Direction) -> Recipe:
    if quantize or getattr(config, "quantization_config", None):
        raise InputError(
            "Steering cannot be baked into quantised weights. Load the model unquantised and ask for a transfer "
            "(--model NAME --transfer), or use the hooks format."
        )
    return plan_biases(config, baked) if isinstance(baked, dict) else plan_ablation(config, baked, dtype)


def write_weights(folder: Path, recipe: Recipe, lm: ModelAdapter) -> bool:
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
        # A text model was cut out of a multimodal checkpoint, whose names it must not get back.
        own_names = plain.config.model_type.endswith("_text")
        plain.save_pretrained(folder, max_shard_size=_SHARD_SIZE, save_original_format=not own_names)
        plain_tokenizer(lm).save_pretrained(folder)
        shards = Checkpoint(str(folder)).shards()
    index = write_shards(folder, shards, recipe.changes(plain))
    for file in folder.glob("*config.json"):
        config = json.loads(file.read_bytes(), object_hook=_without_origins)
        if file.name == "config.json":
            _declare(config, recipe, type(plain).__name__, index)
        elif file.name == "tokenizer_config.json" and "model_type" in recipe.settings:
            config["tokenizer_class"] = type(plain_tokenizer(lm)).__name__  # the old model type may have chosen it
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


def _declare(config: dict[str, Any], recipe: Recipe, architecture: str, index: str) -> None:
    text = config.get("text_config", config)
    for key in (*recipe.dropped, "auto_map", "transformers_weights"):  # the last two name files that are not copied
        config.pop(key, None)
    text.update(recipe.settings)
    if recipe.renamed:
        text.pop("architectures", None)  # llama.cpp's converter prefers the inner one
        config["architectures"] = [f"Steered{architecture}"]
    if index != INDEX:
        config["transformers_weights"] = index


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"The checkpoint takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free in {folder.parent}."
        )

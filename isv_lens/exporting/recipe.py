"""The plan for one checkpoint, and what planning needs to know of an architecture."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from isv_lens.exporting.offsets import MLP_NORMS, find_module
from isv_lens.exporting.shards import Changes
from isv_lens.exporting.steering import blocks_of

MLP_MODULES = ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2", "mlp.fc_out", "fc2")


@dataclass(frozen=True)
class Recipe:
    """How to bake steering into one architecture. It is planned from the config, before any weight is loaded."""

    changes: Callable[[Any], Changes]  # from the Hugging Face model
    settings: dict[str, Any]  # to set in the language model's config
    dropped: tuple[str, ...] = ()  # to take out of it
    # Servers choose their code by the config's `architectures`, and transformers by its `model_type`. So a name that
    # no server knows makes the checkpoint fail there, where it might have run unsteered.
    renamed: bool = False
    cautions: tuple[str, ...] = ()


def skeleton(config: Any, settings: dict[str, Any]) -> nn.ModuleList:
    """The blocks that a config would have with these settings, without weights."""
    config = copy.deepcopy(config.get_text_config())
    if settings.get("model_type") == "llama":
        config = transformers.LlamaConfig.from_dict(config.to_dict())
    config.update(settings)
    with torch.device("meta"):
        return blocks_of(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False))


def normalises_mlp(block: nn.Module) -> bool:
    return bool(find_module(block, MLP_NORMS))

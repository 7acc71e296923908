"""The plain Hugging Face model and tokenizer that a recipient has, and the checkpoint that they come from."""

import copy
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from isv_lens.core.errors import ModelError
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.bridge import share_weights
from isv_lens.models.checksums import of_weights
from isv_lens.models.identity import end_tokens, identify, same_tokenizer
from isv_lens.models.loading import load_tokenizer, no_load_report, origin_of
from isv_lens.models.planning import hub_errors
from isv_lens.models.template import has_bos

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a commit on the hub."""

    source: str
    revision: str | None = None

    def file(self, name: str) -> Path | None:
        if Path(self.source).is_dir():
            return path if (path := Path(self.source, name)).is_file() else None
        with hub_errors(self.source), suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        return None

    def shards(self) -> list[Path]:
        """Empty unless the weights are all there, as safetensors."""
        if single := self.file(SINGLE):
            return [single]
        index = self.file(INDEX)
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
        found = [path for name in names if (path := self.file(name))]
        return found if len(found) == len(names) else []

    def load(self, dtype: torch.dtype | str = "auto") -> tuple[Any, dict[str, Any]]:
        """The whole model, as a recipient loads it, and the report on its keys.

        It stays on the CPU, where weights that keep their stored dtype are mapped from disk and not copied.
        """
        with hub_errors(self.source), no_load_report():
            return transformers.AutoModelForCausalLM.from_pretrained(
                self.source, revision=self.revision, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )


def checkpoint_of(lm: ModelAdapter) -> Checkpoint | None:
    """Where the model says that it came from. Its weights may have changed since."""
    origin = origin_of(lm.model)
    name = origin.name or getattr(lm.hugging_face, "name_or_path", None) or lm.tokenizer.name_or_path
    # A model that was built in memory is known by its class, which is no place to look.
    unnamed = not name or name == type(lm.hugging_face).__name__
    return None if unnamed or origin.adapter else Checkpoint(name, origin.revision)


def stored_model(lm: ModelAdapter) -> tuple[Checkpoint, Any] | None:
    """The model's checkpoint and the model in it, if that is still exactly the model in memory."""
    checkpoint = checkpoint_of(lm)
    with suppress(ModelError):  # moved or deleted since
        if checkpoint and checkpoint.shards():
            model, tokenizer = checkpoint.load()[0], load_tokenizer(checkpoint.source, checkpoint.revision)
            ends = end_tokens(tokenizer, model.generation_config.eos_token_id)
            stored = identify(model, tokenizer, of_weights(model), ends)
            if lm.info.identity and not lm.info.identity.differences(stored):
                return checkpoint, model
    return None


def holds_plain_weights(lm: ModelAdapter) -> bool:
    """Compatibility mode rewrites the weights inside a bridge, into a form that only the bridge can run."""
    return lm.hugging_face is not None and not lm.model.compatibility_mode


def plain_model(lm: ModelAdapter) -> Any:
    """The model without TransformerLens, and free to be hooked. For a bridge it takes no memory."""
    if holds_plain_weights(lm):
        return share_weights(lm.hugging_face)
    if checkpoint := checkpoint_of(lm):
        return checkpoint.load(lm.dtype)[0]
    raise no_checkpoint(lm)


def plain_config(lm: ModelAdapter) -> Any:
    if lm.hugging_face is not None:
        return lm.hugging_face.config
    if checkpoint := checkpoint_of(lm):
        with hub_errors(checkpoint.source):
            return transformers.AutoConfig.from_pretrained(
                checkpoint.source, revision=checkpoint.revision, trust_remote_code=False
            )
    raise no_checkpoint(lm)


def no_checkpoint(lm: ModelAdapter) -> ModelError:
    return ModelError(
        "A HookedTransformer, or a bridge in compatibility mode, keeps no plain Hugging Face model, and no "
        f"checkpoint is known to hold the weights of {lm.info}. Save the Hugging Face model, with any adapter "
        "merged, and export from load_model(folder)."
    )


def plain_tokenizer(lm: ModelAdapter) -> Any:
    """The stored tokenizer if it is still the model's, since TransformerLens edits the one that it holds."""
    origin = origin_of(lm.model)
    checkpoint = Checkpoint(origin.name, origin.revision) if origin.adapter and origin.name else checkpoint_of(lm)
    with suppress(ModelError):
        if checkpoint:
            stored = load_tokenizer(checkpoint.source, checkpoint.revision)
            if same_tokenizer(stored, lm.tokenizer) and stored.eos_token == lm.tokenizer.eos_token:
                return stored
    tokenizer = copy.deepcopy(lm.tokenizer)
    if not has_bos(tokenizer):
        tokenizer.bos_token = None
    return tokenizer

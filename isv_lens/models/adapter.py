"""One view of a `TransformerBridge` (TransformerLens 4.5+) or a `HookedTransformer` (3.9)."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
import transformers
from torch import nn

from isv_lens.core.conditions import Condition
from isv_lens.core.errors import InputError, MismatchError, ModelError, check_option
from isv_lens.core.provenance import ModelInfo, Provenance, digest
from isv_lens.core.sites import Kind, Point, Shape
from isv_lens.models import checksums, identity
from isv_lens.models.bridge import check_bridge, is_a, is_bridge
from isv_lens.models.layers import shape_of
from isv_lens.models.loading import is_hugging_face, load_model, origin_of
from isv_lens.models.locations import absolute, remember
from isv_lens.models.user_hooks import hooked_modules

Model = Any  # a TransformerBridge or HookedTransformer; most functions also take a Hugging Face model


@dataclass(frozen=True, eq=False)
class ModelAdapter:
    """A model as it is now. Make one for each call: users edit, move and hook models between calls."""

    model: Model

    @classmethod
    def of(cls, model: Model) -> "ModelAdapter":
        if is_hugging_face(model):
            model = load_model(model)
        if is_bridge(model):
            check_bridge(model)
        elif not is_a(model, "HookedTransformer"):
            raise InputError(
                f"Expected a TransformerLens or Hugging Face model; got {type(model).__name__}. load_model gives one."
            )
        if getattr(model.cfg, "attention_dir", "causal") != "causal":
            raise ModelError(f"{model.cfg.model_name} attends in both directions; isv-lens needs a decoder.")
        lm = cls(model)
        if not lm.shape.n_sites:
            raise ModelError(
                f"TransformerLens gives {model.cfg.model_name} no hook_z, and isv-lens needs it to reach the heads."
            )
        return lm

    @property
    def hugging_face(self) -> Any:
        """The model that a bridge wraps; None for a HookedTransformer."""
        return self.model.original_model if is_bridge(self.model) else None

    @property
    def tokenizer(self) -> Any:
        if self.model.tokenizer is None:
            raise ModelError("The model has no tokenizer, and isv-lens needs one to read text.")
        return self.model.tokenizer

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.model)

    def grid(self, kind: Kind) -> Shape:
        """The shape of one kind of site."""
        check_option("site", kind, Kind)
        if kind == "head":
            return self.shape
        points = self.model.hook_dict
        for layer in range(self.shape.n_layers):
            if (name := Point(layer, kind).name) not in points:
                raise ModelError(f"{self.model.cfg.model_name} has no {name}, so it has no {kind} sites.")
        return Shape(self.shape.n_layers, 1, self.model.cfg.d_model, kind)

    @property
    def context(self) -> int:
        """The most tokens that one text may have."""
        return self.model.cfg.n_ctx

    @property
    def device(self) -> torch.device:
        """Where tokens go in, and results gather."""
        device = self._embedding.device
        return torch.device("cpu") if device.type == "meta" else device  # offloaded weights

    @property
    def dtype(self) -> torch.dtype:
        return self._embedding.dtype

    @property
    def _embedding(self) -> torch.Tensor:
        return self.hugging_face.get_input_embeddings().weight if self.hugging_face else self.model.W_E

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends the model's turn."""
        tokenizer, recorded = self.model.tokenizer, origin_of(self.model).end_tokens
        if self.hugging_face is not None:
            return identity.end_tokens(tokenizer, self.hugging_face.generation_config.eos_token_id)
        # A HookedTransformer keeps no generation config; its tokenizer knows where that is.
        source = getattr(tokenizer, "name_or_path", None)
        return identity.end_tokens(tokenizer, recorded or (_stored_end_tokens(source) if source else None))

    @cached_property
    def state(self) -> str:
        """Changes when a weight is edited, replaced, cast or moved."""
        return checksums.quick_state(self.model)

    @cached_property
    def info(self) -> ModelInfo:
        origin, config = origin_of(self.model), getattr(self.hugging_face, "config", None)
        source = origin.name or absolute(getattr(config, "name_or_path", None) or self.model.cfg.model_name)
        weights = identity.weights_of(self.model, self.state)
        info = ModelInfo(
            name=source,
            revision=origin.revision,
            dtype=str(self.dtype).removeprefix("torch."),
            fingerprint=identity.fingerprint(weights, self.model.tokenizer),
            adapter=origin.adapter,
            quantize=origin.quantize,
            identity=identity.identify(self.model, self.model.tokenizer, weights, self.end_tokens),
        )
        remember(info, source, origin.adapter)
        return info

    @cached_property
    def cache_key(self) -> str:
        """All that cached work depends on in the model.

        A hook can read anything, so work done with hooks attached gets a key that no other adapter has.
        """
        if self.has_hooks():
            return uuid.uuid4().hex
        described = self.info.model_dump(include={"identity", "dtype", "quantize"})
        return digest([described, checksums.unrounded(self.model)])

    def check_owns(self, provenance: Provenance, shape: Shape, transfer: bool) -> None:
        """Refuse vectors that another model gave, unless the caller asked for a transfer."""
        if shape != (own := self.grid(shape.kind)):
            raise MismatchError(f"These vectors are for a model with {shape}; this one has {own}.")
        if not transfer:
            provenance.check_model(self.info)

    def check_condition(self, condition: Condition, transfer: bool) -> None:
        """The same for a condition."""
        stream = self.grid("resid")
        if len(condition.direction) != stream.d_head or condition.layer >= stream.n_layers:
            raise MismatchError(f"This condition was fitted on {condition.model}, and {self.info} has another shape.")
        if not transfer and (differences := condition.model.differences(self.info)):
            raise MismatchError(
                f"This condition was fitted on {condition.model}, and {self.info} differs in {', '.join(differences)}. "
                "Fit it on this model, or ask for a transfer (transfer=True, --transfer)."
            )

    def has_hooks(self) -> bool:
        """Whether the user has hooks on the model, of TransformerLens's kind or PyTorch's."""
        return bool(hooked_modules(self.model))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Dropout off, for the length of the block."""
        roots = nn.ModuleList(filter(None, [self.model, self.hugging_face]))
        training = [module for module in roots.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True


@cache
def _stored_end_tokens(source: str) -> int | list[int] | None:
    with suppress(OSError):  # many models publish none
        return transformers.GenerationConfig.from_pretrained(source).eos_token_id
    return None

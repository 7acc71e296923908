"""One of the two models: all that can be known of it without its weights, and the way to load them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from isv_lens.core.errors import InputError
from isv_lens.core.sites import Shape
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.loading import check_adapter, load_planned, load_tokenizer
from isv_lens.models.locations import absolute
from isv_lens.models.planning import Plan, plan_model

if TYPE_CHECKING:
    from isv_lens.run.loader import Loader

_NO_LIMIT = 1 << 30


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    architecture: str
    shape: Shape
    width: int
    context: int
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype
    plan: Plan | None  # of one that is given by name
    load: Callable[[], Model]

    @classmethod
    def of(
        cls, model: Any, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
    ) -> "Candidate":
        if is_name(model):
            return cls.planned(plan_model(model, device, dtype))
        lm = ModelAdapter.of(model)
        config = lm.model.cfg
        return cls(
            lm.info.name,
            _architecture(lm.hugging_face.config) if lm.hugging_face else config.original_architecture,
            lm.shape,
            config.d_model,
            lm.context,
            lm.tokenizer,
            lm.device,
            lm.dtype,
            None,
            lambda: lm.model,
        )

    @classmethod
    def of_loader(cls, loader: "Loader") -> "Candidate":
        return cls.planned(loader.plan_on_workers, loader.options.adapter) if loader.is_named else cls.of(loader.model)

    @classmethod
    def planned(cls, plan: Plan, adapter: str | None = None) -> "Candidate":
        if adapter is not None:
            check_adapter(plan, adapter := absolute(os.fspath(adapter)))
        config = plan.config.get_text_config()
        return cls(
            plan.source,
            _architecture(config),
            plan.shape,
            config.hidden_size,
            getattr(config, "max_position_embeddings", None) or _NO_LIMIT,
            load_tokenizer(plan.source, plan.revision),
            torch.device("cuda" if plan.device == "auto" else plan.device),
            plan.dtype,
            plan,
            partial(load_planned, plan, adapter),
        )

    def is_built_like(self, other: "Candidate") -> bool:
        return (self.architecture, self.shape, self.width) == (other.architecture, other.shape, other.width)


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def check_placement(models: Sequence[Any], device: Any, dtype: Any) -> None:
    if (device is not None or dtype is not None) and not any(map(is_name, models)):
        raise InputError("Models in memory are taken as they are: device and dtype apply to those given by name.")


def _architecture(config: Any) -> str:
    """The class name, which is all that a HookedTransformer keeps."""
    kind = config.get_text_config().model_type
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, kind)

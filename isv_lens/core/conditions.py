"""A test of a prompt, which decides whether its row is steered (CAST; Lee et al. 2024)."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from isv_lens.core import storage
from isv_lens.core.provenance import ModelInfo

_KIND = "a condition"


@dataclass(frozen=True, eq=False, repr=False)
class Condition:
    """What `fit_condition` returns, for `bundle.when`. `~condition` is its opposite."""

    name: str
    model: ModelInfo
    layer: int
    direction: Float[Tensor, " d_model"]
    threshold: float
    accuracy: float  # on validation, as the mean over both sides
    template_args: dict[str, Any] = field(default_factory=dict)  # they change how a prompt ends, which is what it reads

    def holds(self, z: Float[Tensor, "prompt d_model"]) -> Bool[Tensor, " prompt"]:
        """<z, direction> > threshold, where z is the unsteered stream after `layer` at a prompt's last token."""
        return (z.float() * self.direction.to(z.device)).sum(-1) > self.threshold

    def __invert__(self) -> "Condition":
        name = self.name.removeprefix("not ") if self.name.startswith("not ") else f"not {self.name}"
        return replace(self, name=name, direction=-self.direction, threshold=-self.threshold)

    def save(self, path: storage.PathLike) -> Path:
        """Write one `.safetensors` file. A bundle's own file holds its conditions too."""
        return storage.save(path, _KIND, *self.to_stored())

    @classmethod
    def load(cls, path: storage.PathLike) -> "Condition":
        return cls.from_stored(*storage.load(path, _KIND))

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        array = self.direction.numpy(force=True)
        key = f"condition.{storage.checksum({}, {'': array})[:32]}"
        return vars(self) | {"model": self.model.model_dump(), "direction": key}, {key: array}

    @classmethod
    def from_stored(cls, record: dict[str, Any], arrays: storage.Arrays) -> "Condition":
        model, direction = ModelInfo(**record["model"]), torch.tensor(arrays[record["direction"]])
        return cls(**dict[str, Any](record, model=model, direction=direction))

    def __repr__(self) -> str:
        return f"Condition({self.name}: after layer {self.layer}, {self.accuracy:.0%} right on validation)"

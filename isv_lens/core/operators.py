"""Operators: what an intervention does to an activation z, given a site's vector mu and a strength.

A stored file holds an operator's name, settings and arrays. The name is only ever looked up among the classes that
the program has already defined, so no file can make us import or run anything.
"""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, dataclass_transform
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core import curves, storage
from isv_lens.core.errors import InputError, first_line

Tokens = Float[Tensor, "token width"]
Vector = Float[Tensor, " width"]
_REGISTERED: dict[str, type["Operator"]] = {}
# Beside the operators and not in them, so that none takes a device's arrays along to a worker.
_COPIES: WeakKeyDictionary["Operator", dict[torch.device, Any]] = WeakKeyDictionary()


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclass(frozen=True, eq=False)
class Operator:
    """The base class of operators. A subclass sets `name`, defines `apply`, and goes into `intervene`.

    It becomes a frozen dataclass, with no decorator. Its fields are saved with a bundle, so each must be an array or
    a value that JSON keeps as it is. In `apply` the arrays are tensors on the activation's device, floats as fp32.
    """

    name: ClassVar[str]  # under which it is stored
    scales: ClassVar[bool] = False  # whether `factor * bundle` may multiply the strength
    # Nothing shows whether a user's class still computes what it did, so each definition has its own cache keys.
    definition_id: ClassVar[str]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)
        cls.definition_id = "" if cls.__module__.startswith("isv_lens.") else uuid.uuid4().hex
        if "name" in vars(cls):
            taken = _REGISTERED.get(cls.name, cls)
            if repr(taken) != repr(cls):  # the same module and class name: a notebook cell that is run again
                raise InputError(f"The operator name {cls.name!r} is taken by {taken!r}. Choose another.")
            _REGISTERED[cls.name] = cls

    def apply(self, z: Tokens, vector: Vector, strength: float) -> Tokens:
        """The new activations of one site, in fp32. Treat each token by itself: they come from many texts."""
        raise InputError(f"{type(self).__name__} must define apply(z, vector, strength).")

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: array.to(device) for name, array in self._arrays().items()})

    def to_stored(self) -> tuple[Any, dict[str, np.ndarray]]:
        """Arrays are named by their content, so that sites which share one store it once."""
        settings, references, arrays = self._fields(), {}, {}
        for name, tensor in self._arrays().items():
            array = tensor.numpy(force=True)
            key = f"operator.{storage.checksum({}, {'': array})[:32]}"
            references[name], arrays[key] = [key, array.shape], array
            del settings[name]
        for name, value in settings.items():
            with suppress(TypeError, ValueError):
                if json.loads(json.dumps(value)) == value:
                    continue
            raise InputError(
                f"{type(self).__name__}.{name} cannot be stored. A field must be an array, or else a number, string, "
                f"boolean or None, or a list or dict of those; got {type(value).__name__}."
            )
        record = {"name": self.name, "settings": settings, "arrays": references}
        return record if settings or arrays else self.name, arrays

    @staticmethod
    def from_stored(record: Any, arrays: storage.Arrays) -> "Operator":
        record = {"name": record, "settings": {}, "arrays": {}} if isinstance(record, str) else record
        if (name := record["name"]) not in _REGISTERED:
            raise InputError(
                f"No operator is named {name!r}; there are {', '.join(sorted(_REGISTERED))}. "
                "If it is yours, define or import its class first."
            )
        tensors = {field: torch.tensor(arrays[key]).reshape(shape) for field, (key, shape) in record["arrays"].items()}
        try:
            return _REGISTERED[name](**record["settings"], **tensors)
        except TypeError as error:
            raise InputError(f"The operator {name!r} has other fields than those given: {first_line(error)}") from error

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}

    def _arrays(self) -> dict[str, Tensor]:
        tensors = {
            name: value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
            for name, value in self._fields().items()
            if isinstance(value, Tensor | np.ndarray | np.number)
        }
        return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


class Add(Operator):
    name, scales = "add", True

    def apply(self, z: Tokens, vector: Vector, strength: float) -> Tokens:
        return z + strength * vector


class Clamp(Operator):
    name = "clamp"

    def apply(self, z: Tokens, vector: Vector, strength: float) -> Tokens:
        """Move along the vector until <z, mu> is the strength."""
        return z + (strength - z @ vector)[:, None] * vector / (vector @ vector)


class Ablate(Operator):
    name = "ablate"

    def apply(self, z: Tokens, vector: Vector, strength: float) -> Tokens:
        return Clamp().apply(z, vector, 0)


class Affine(Operator):
    """z - proj(z - r) + alpha mu, where proj projects on mu and r is the negative side's mean. That is a clamp."""

    name = "affine"
    level: float  # <r, mu>

    def target(self, vector: Vector, strength: float) -> float:
        return self.level + strength * float(vector @ vector)

    def apply(self, z: Tokens, vector: Vector, strength: float) -> Tokens:
        return Clamp().apply(z, vector, self.target(vector, strength))


class Curved(Operator):
    """An operator whose equation is the function of its name in `curves.py`, which an export can carry."""

    scales = True

    def to(self, device: torch.device) -> Self:
        """Once for each device, and not for each token: a kernel holds megabytes."""
        if device not in (copies := _COPIES.setdefault(self, {})):
            with torch.inference_mode(False):  # a later pass may need gradients
                copies[device] = super().to(device)
        return copies[device]

    def apply(self, z: Tokens, vector: Vector, strength: float) -> Tokens:
        return getattr(curves, self.name)(z, vector, strength, **self._fields())


class Kernel(Curved):
    """Kernel-PCA steering, as `fit_kernel` gives it. The kernel sees x = (z - mean) / scale."""

    name = "kernel"
    degree: int  # of the kernel (<x, y> + 1)^degree
    mean: Vector
    scale: float
    reach: float  # a longer x is shortened to this
    examples: Float[Tensor, "example width"]
    centre: Float[Tensor, " example"]  # the mean kernel value with each example
    encoder: Float[Tensor, "example component"]
    codes: Float[Tensor, "example component"]  # phi of the examples
    decoder: Float[Tensor, "example width"]
    direction: Float[Tensor, " component"]  # the difference of the two sides' mean codes


class Subspace(Curved):
    """Manifold steering. Its vector is the point on the curve that is steered to."""

    name = "subspace"
    basis: Float[Tensor, "width component"]


def as_operator(value: Operator | str) -> Operator:
    """An operator, or the name of one that needs no arguments."""
    if isinstance(value, str):
        return Operator.from_stored(value, {})
    if not isinstance(value, Operator):
        raise InputError(f"operator must be an instance of an Operator class, or the name of one; got {value!r}.")
    if "name" not in vars(type(value)):  # it would be saved as its parent class
        raise InputError(f"{type(value).__name__} must set a `name` of its own.")
    return value

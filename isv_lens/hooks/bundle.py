"""The hook bundle: a sequence of `(name, fn)` pairs that still knows what it does."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.core import storage
from isv_lens.core.cache import digest
from isv_lens.core.conditions import Condition
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.core.interventions import Intervention, conditions_of, padded, stack_edits
from isv_lens.core.notebook import card
from isv_lens.core.operators import Operator
from isv_lens.core.provenance import ModelInfo, Provenance
from isv_lens.core.sites import SITES, Shape
from isv_lens.hooks.parts import Hook, Part, Recorder, Steer
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import with_defaults
from isv_lens.models.loading import is_hugging_face
from isv_lens.models.watching import Watch

_KIND = "a bundle"


class Bundle(Sequence[Hook]):
    """Hooks for `run_with_hooks` and `model.hooks`. They run in the order in which they were added.

    Bundles add to each other and to a list of your own hooks. Steering also scales by a number.
    """

    def __init__(self, parts: Sequence[Steer | Recorder | Hook] = ()) -> None:
        self.parts = tuple(parts)
        for part in self.parts:
            if not isinstance(part, Part) and not (
                isinstance(part, tuple | list) and len(part) == 2 and callable(part[1])
            ):
                raise InputError(f"A hook is a (name, function) pair; got {part!r}.")
        self._factory_parts = [part for part in self.parts if isinstance(part, Part)]  # without the user's hooks
        for first, second in combinations({part.shape for part in self._factory_parts}, 2):
            if first.kind == second.kind or first.n_layers != second.n_layers:
                raise InputError(f"These bundles are for different models: {first}, and {second}.")

    def __len__(self) -> int:
        return len(self._bare)

    def __getitem__(self, index: Any) -> Any:
        return self._bare[index]

    def __add__(self, other: Sequence[Hook]) -> "Bundle":
        if not isinstance(other, Bundle | list | tuple):
            return NotImplemented
        return Bundle(self.parts + as_bundle(other).parts)

    def __radd__(self, other: Sequence[Hook]) -> "Bundle":
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self
        return as_bundle(other) + self if isinstance(other, list | tuple) else NotImplemented

    def __mul__(self, factor: float) -> "Bundle":
        if not isinstance(factor, Real):
            return NotImplemented

        def scaled(part: Steer) -> Steer:
            items = tuple(replace(item, coefficient=item.coefficient * float(factor)) for item in part.interventions)
            # An effect that was measured holds only at its own strength.
            settings = {name: value for name, value in part.settings.items() if name != "effect" or factor == 1}
            return replace(
                part, interventions=items, settings=settings | {"scale": settings.get("scale", 1) * float(factor)}
            )

        if factor != 1 and not all(item.operator.scales for item in self.interventions):
            raise InputError(f"Only additive steering, or an operator with `scales` set, can be scaled; got {self!r}")
        return Bundle([scaled(part) for part in self.only_steering("be scaled")])

    __rmul__ = __mul__
    __array_ufunc__ = None  # or a NumPy number on the left would treat the bundle as an array

    def __neg__(self) -> "Bundle":
        return self * -1

    def __sub__(self, other: "Bundle") -> "Bundle":
        return self + -other if isinstance(other, Bundle) else NotImplemented

    def __truediv__(self, divisor: float) -> "Bundle":
        return self * (1 / divisor)

    def when(self, condition: Condition) -> "Bundle":
        """The same steering, but only in the rows whose prompt meets a condition from `fit_condition`."""
        if not isinstance(condition, Condition):
            raise InputError(f"when takes a condition, as fit_condition gives; got {type(condition).__name__}.")

        def gated(part: Steer) -> Steer:
            ours, its = (with_defaults(each.template_args) for each in (part.provenance, condition))
            if digest(ours) != digest(its):
                raise MismatchError(
                    f"The vectors were fitted with template_args={ours}, and the condition with {its}. "
                    "Give fit_condition the vectors' template_args."
                )
            items = tuple(replace(item, conditions=(*item.conditions, condition)) for item in part.interventions)
            # What was measured without the condition no longer holds.
            settings = {name: value for name, value in part.settings.items() if name != "effect"}
            return replace(part, interventions=items, settings=settings)

        return Bundle([gated(part) for part in self.only_steering("take a condition")])

    def _repr_html_(self) -> str:
        rows = [
            item.site.columns
            | {"operator": item.operator.name, "alpha": item.coefficient}
            | {"norm": item.tensor.norm().item(), "at": item.positions}
            for item in self.interventions
        ]
        return card(repr(self), pd.DataFrame(rows))

    def __repr__(self) -> str:
        described = [str(part) if isinstance(part, Part) else f"your hook on {part[0]}" for part in self.parts]
        return f"Bundle({'; '.join(described)})"

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return tuple(item for part in self.parts if isinstance(part, Steer) for item in part.interventions)

    @property
    def provenance(self) -> Provenance:
        """How the vectors of its first part were fitted."""
        if not self._factory_parts:
            raise InputError("This bundle holds no vectors.")
        return self._factory_parts[0].provenance

    @property
    def model(self) -> ModelInfo:
        """The model that a search chose it on, or else that of its vectors. They differ only in a transfer."""
        return next((part.chosen_on for part in self.parts if isinstance(part, Steer)), None) or self.provenance.model

    @property
    def offsets(self) -> Float[Tensor, "layer head d_head"]:
        """What is added to each head: coefficient times vector, and zero where a head is left alone."""
        modes = {(item.positions, item.site.kind) for item in self.interventions}
        if len(modes) != 1 or not all(item.adds for item in self.interventions):
            raise InputError(
                "offsets needs a bundle that only adds, to every prompt, in one position mode at one kind of site; "
                "see .interventions."
            )
        shape = next(part.shape for part in self.parts if isinstance(part, Steer))
        offsets = torch.zeros(shape.size)
        for point, edits in stack_edits([self.interventions], shape).items():
            (offsets[point.layer],) = padded(edits.popitem()[1], *shape.size[1:])
        return offsets

    def check_model(self, lm: ModelAdapter, transfer: bool = False) -> None:
        for part in self._factory_parts:
            chosen_here = isinstance(part, Steer) and part.chosen_on and not part.chosen_on.differences(lm.info)
            lm.check_owns(part.provenance, part.shape, transfer or bool(chosen_here))
        for condition in conditions_of(self.interventions):
            lm.check_condition(condition, transfer)

    @contextmanager
    def on(self, model: Model, *, transfer: bool = False) -> Iterator[Model]:
        """Attach the hooks for a `with` block, in which they know each pass's padding and where its prompt ends.

        Vectors from another model are refused, unless `transfer` is set.
        """
        if is_hugging_face(model):
            raise InputError("Hooks need a TransformerLens model. Wrap this one first: load_model(model).")
        lm = ModelAdapter.of(model)
        self.check_model(lm, transfer)
        watch = Watch(lm)
        with ExitStack() as stack:
            if any(part.needs_roles for part in self._factory_parts):
                stack.enter_context(watch.attached())
            stack.enter_context(model.hooks(fwd_hooks=self._compile(watch)))
            yield model

    def save(self, path: storage.PathLike) -> Path:
        """Write one `.safetensors` file. A mask belongs to one batch, and is not saved."""
        return storage.save(path, _KIND, *self.to_stored())

    @classmethod
    def load(cls, path: storage.PathLike) -> "Bundle":
        return cls.from_stored(*storage.load(path, _KIND))

    def to_stored(self) -> tuple[dict[str, Any], storage.Arrays]:
        parts, arrays, conditions = [], dict[str, Any](), conditions_of(self.interventions)
        for i, part in enumerate(self.only_steering("be saved")):
            items = []
            for item in part.interventions:
                operator, held = item.operator.to_stored()
                placed = {"head": item.site, "coefficient": item.coefficient, "positions": item.positions}
                when = {"when": [*map(conditions.index, item.conditions)]} if item.conditions else {}
                items.append(placed | {"operator": operator} | when)
                arrays |= held
            vectors = [padded(item.tensor, part.shape.d_head) for item in part.interventions]
            arrays[f"vectors.{i}"] = torch.stack(vectors).numpy(force=True)
            source = {
                "provenance": part.provenance.model_dump(),
                "shape": part.shape,
                "settings": _shareable(part.settings),
            }
            parts.append(source | {"interventions": items})
        record: dict[str, Any] = {"parts": parts}
        for stored, held in map(Condition.to_stored, conditions):
            record.setdefault("conditions", []).append(stored)
            arrays |= held
        return record, arrays

    @classmethod
    def from_stored(cls, record: dict[str, Any], arrays: storage.Arrays) -> "Bundle":
        parts, conditions = [], [Condition.from_stored(stored, arrays) for stored in record.get("conditions", ())]
        for i, part in enumerate(record["parts"]):
            shape, items = Shape.from_json(part["shape"]), []
            for item, vector in zip(part["interventions"], torch.from_numpy(arrays[f"vectors.{i}"]), strict=True):
                site, operator = SITES[shape.kind](*item["head"]), Operator.from_stored(item["operator"], arrays)
                own, when = vector[: shape.width(site)], tuple(conditions[n] for n in item.get("when", ()))
                items.append(Intervention(site, own, item["coefficient"], item["positions"], operator, when))
            parts.append(Steer(Provenance(**part["provenance"]), shape, None, tuple(items), part["settings"]))
        return Bundle(parts)

    @cached_property
    def _bare(self) -> list[Hook]:
        return self._compile(None)

    def _compile(self, watch: Watch | None) -> list[Hook]:
        return [hook for part in self.parts for hook in (part.hooks(watch) if isinstance(part, Part) else [part])]

    def only_steering(self, purpose: str) -> list[Steer]:
        """The parts, unless a probe or a user's hook is among them."""
        steering = [part for part in self.parts if isinstance(part, Steer)]
        if len(steering) < len(self.parts):
            raise InputError(f"Only steering can {purpose}, and this bundle holds more: {self!r}")
        return steering


def _shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 named a local model by its path, so the models in the settings are written anew."""
    models = {name: ModelInfo(**settings[name]).model_dump() for name in ("chosen_on", "model") if name in settings}
    return settings | models | ({"spoof": _shareable(settings["spoof"])} if "spoof" in settings else {})


def as_bundle(hooks: Sequence[Hook] | None) -> Bundle:
    if not isinstance(hooks, Iterable | None):
        raise InputError(f"Expected a bundle, as steer or iti gives, or a list of hooks; got {type(hooks).__name__}.")
    return hooks if isinstance(hooks, Bundle) else Bundle(hooks or ())


def load_bundle(path: storage.PathLike) -> Bundle:
    """A bundle that `Bundle.save` wrote. The `.safetensors` suffix may be left out."""
    return with_caution(Bundle.load(path))


def with_caution(bundle: Bundle) -> Bundle:
    """Warns if a search chose it, and on test it then broke that search's limits or had no clear effect."""
    effects = [part.settings.get("effect", {}) for part in bundle.only_steering("be loaded")]
    if any(effect.get("limits") == "failed" for effect in effects):
        warnings.warn("On test, this bundle broke its search's limits on damage. Scale it down.", stacklevel=3)
    elif any((lead := effect.get("lead")) and not (lead[1] or 0) > 0 for effect in effects):
        warnings.warn("On test, this bundle was not clearly better than no steering.", stacklevel=3)
    return bundle

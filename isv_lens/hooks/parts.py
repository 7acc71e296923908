"""What a bundle is made of, and how each part compiles to `(name, fn)` pairs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from isv_lens.core.cache import digest
from isv_lens.core.conditions import Condition
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.core.interventions import (
    Edits,
    Intervention,
    Readout,
    Role,
    Steering,
    apply_edits,
    conditions_of,
    decided,
    inner_products,
    last_real,
    on_grid,
    roles_of,
    stack_edits,
)
from isv_lens.core.provenance import ModelInfo, Provenance
from isv_lens.core.sites import Point, Shape, Site
from isv_lens.models.watching import Watch

Hook = tuple[Any, Callable[..., Any]]  # a name or a filter on names, and the function
_WORDS = {"add": ("steer", " by {:+g}"), "ablate": ("ablate", ""), "clamp": ("clamp", " to {:g}")}
_WORDS["subspace"] = "steer on the manifold of", " by {:g} of the way"
_HINT = "Pass attention_mask= to the factory, or run inside `with bundle.on(model):`."


@dataclass(frozen=True, eq=False)
class Part:
    """The result of one factory call: steering, or a recorder."""

    provenance: Provenance
    shape: Shape
    attention_mask: Int[Tensor, "batch pos"] | None

    def __post_init__(self) -> None:
        mask = self.attention_mask
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.any(1).all()):
            raise InputError("attention_mask must be a [batch, position] tensor with a real token in every row.")

    def _hook(self, verb: str, point: Point, function: Callable[[Tensor], Tensor | None]) -> Hook:
        return point.name, _Named(f"{verb} layer {point.layer}", partial(self._checked, point.layer, function))

    def _checked(self, layer: int, function: Callable[[Tensor], Tensor | None], z: Tensor) -> Tensor | None:
        if z.shape[2:] != self.shape.at(layer):
            raise MismatchError(
                f"These vectors are for a model with {self.shape}, but the activation has the shape {tuple(z.shape)}."
            )
        return function(z)

    def _roles(self, z: Tensor, watch: Watch | None, may_extend: bool) -> Int[Tensor, "batch pos"] | None:
        batch, length = z.shape[:2]
        mask = self.attention_mask
        if mask is None:
            return watch.roles(batch, length) if watch else None
        if len(mask) != batch or length < mask.shape[1] or (length > mask.shape[1] and not may_extend):
            raise InputError(
                f"attention_mask has the shape {tuple(mask.shape)}, but this pass has {(batch, length)}. "
                "To generate, leave the mask out and run inside `with bundle.on(model):`."
            )
        return roles_of(mask, length - mask.shape[1])


@dataclass(frozen=True, eq=False)
class Steer(Part):
    interventions: tuple[Intervention, ...]
    settings: dict[str, Any] = field(default_factory=dict)  # how they were chosen

    @property
    def chosen_on(self) -> ModelInfo | None:
        """The model that a search chose it on."""
        return ModelInfo(**self.settings["chosen_on"]) if "chosen_on" in self.settings else None

    @property
    def needs_roles(self) -> bool:
        return any(item.positions != "all" or item.conditions for item in self.interventions)

    @property
    def runs(self) -> list[tuple[tuple[Condition, ...], Steering]]:
        """The interventions in order, with neighbours that have the same conditions together and without them."""
        return [(met, decided(items, met)) for met, items in groupby(self.interventions, lambda item: item.conditions)]

    def hooks(self, watch: Watch | None) -> list[Hook]:
        """One hook for each layer, however many of its heads are steered."""
        keys = {each: digest([each, self._mask_key]) for each in conditions_of(self.interventions)}
        if watch:
            watch.decider.tests |= {key: (c.layer, partial(self._test, watch, c)) for c, key in keys.items()}
        return [
            self._hook("steer", point, partial(self._edit, watch, edits, [keys[each] for each in conditions]))
            for conditions, steering in self.runs
            for point, edits in stack_edits([steering], self.shape).items()
        ]

    @property
    def _mask_key(self) -> Any:
        return None if self.attention_mask is None else self.attention_mask.tolist()

    def _test(self, watch: Watch, condition: Condition, z: Tensor) -> Bool[Tensor, " batch"]:
        roles = self._roles(z, watch, may_extend=True)
        assert roles is not None
        return condition.holds(z[(roles == Role.LAST).to(z.device)])

    def _edit(self, watch: Watch | None, edits: Edits, tests: list[str], z: Tensor) -> Tensor:
        roles = None
        for step, tensor in edits.items():
            if tensor.device != z.device:  # once, not in every pass
                edits[step] = tensor.to(z.device)
            if step.positions != "all" and (roles := self._roles(z, watch, may_extend=True)) is None:
                raise InputError(f"A bare hook cannot tell which positions are {step.positions!r}. {_HINT}")
        edited = apply_edits(z, edits, roles)
        for key in tests:
            if watch is None:
                raise InputError("A bare hook cannot test a prompt's condition. Run inside `with bundle.on(model):`.")
            edited = torch.where(watch.decider.met(key, len(z)).to(z.device).view(-1, 1, 1, 1), edited, z)
        return edited

    def __str__(self) -> str:
        name = self.interventions[0].operator.name
        verb, amount = _WORDS.get(name, (name, " with strength {:g}"))
        items = [f"{item.site}{amount.format(item.coefficient)}" for item in self.interventions]
        more = f" and {len(items) - 4} more" if len(items) > 4 else ""
        where = "/".join(sorted({item.positions for item in self.interventions}))
        when = "".join(f", when {condition.name}" for condition in conditions_of(self.interventions))
        return f"{verb} {self.provenance.concept} at {where} positions{when}: {', '.join(items[:4])}{more}"


@dataclass(frozen=True, eq=False)
class Recorder(Part):
    readout: Readout
    every_token: bool
    detach: bool
    _latest: dict[Site, Float[Tensor, "text *pos"]] = field(default_factory=dict)

    @property
    def needs_roles(self) -> bool:
        return not self.every_token

    @property
    def values(self) -> Float[Tensor, "text *pos head"]:
        if len(self._latest) < len(self.readout.sites):
            raise InputError("Nothing is recorded: no pass with this probe has reached all of its heads.")
        device = next(iter(self._latest.values())).device
        return torch.stack([self._latest[site].to(device) for site in self.readout.sites], dim=-1)

    def hooks(self, watch: Watch | None) -> list[Hook]:
        return [
            self._hook("record", point, partial(self._record, watch, point.layer))
            for point in sorted({site.point for site in self.readout.sites})
        ]

    def _record(self, watch: Watch | None, layer: int, z: Tensor) -> None:
        if any(seen.layer >= layer for seen in self._latest):  # a new pass has begun
            self._latest.clear()
        z = z.detach() if self.detach else z
        if not self.every_token:
            roles = self._roles(z, watch, may_extend=False)
            if roles is None and len(z) > 1:
                raise InputError(f"A bare hook cannot tell where each text of a batch ends. {_HINT}")
            z = z[:, -1] if roles is None else z[torch.arange(len(z)), last_real(roles).to(z.device)]
        columns = {site: i for i, site in enumerate(self.readout.sites) if site.layer == layer}
        assert self.readout.directions is not None
        z = z[..., [site.head for site in columns], :]
        directions = self.readout.directions[list(columns.values()), : z.shape[-1]]
        self._latest.update(zip(columns, inner_products(z, directions).unbind(-1), strict=True))

    def __str__(self) -> str:
        where = "every token" if self.every_token else "the last token"
        return f"record {self.provenance.concept} in {len(self.readout.sites)} {self.shape.noun}s at {where}"


@dataclass(frozen=True, eq=False)
class _Named:
    """A hook with a short repr. TransformerLens takes the repr of every hook that it adds."""

    name: str
    function: Callable[[Tensor], Tensor | None]

    def __call__(self, z: Tensor, hook: Any = None) -> Tensor | None:
        return on_grid(self.function, z)

    def __repr__(self) -> str:
        return f"<{self.name}>"

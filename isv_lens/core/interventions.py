"""What is done to a model, and what is read from it, as frozen data.

Data can be saved, batched and compiled to hooks; a closure cannot. The hook bundles and the engine
both apply interventions through `stack_edits` and `apply_edits`.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from isv_lens.core.conditions import Condition
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.operators import Ablate, Add, Affine, Clamp, Operator, as_operator
from isv_lens.core.sites import Point, Shape, Site, grid_index

Positions = Literal["all", "last", "prompt", "generated"]
Read = Literal["last", "mean"] | int
_PROJECTING = Ablate, Affine, Clamp


class Role(IntEnum):
    """What a token is. Every position mode is a function of the role alone."""

    PAD = 0
    PROMPT = 1
    LAST = 2  # the prompt's last token
    GENERATED = 3  # sampled, or part of a given answer


@dataclass(frozen=True, eq=False)
class Intervention:
    """An edit of one site at some positions: `operator.apply(z, tensor, coefficient)`."""

    site: Site
    tensor: Float[Tensor, " d_head"]
    coefficient: float
    positions: Positions = "all"
    operator: Operator = Add()  # noqa: RUF009 (it is frozen)
    conditions: tuple[Condition, ...] = field(default=(), metadata={"optional": True})  # a prompt must meet them all

    def __post_init__(self) -> None:
        check_option("positions", self.positions, Positions)
        object.__setattr__(self, "operator", as_operator(self.operator))
        if not math.isfinite(self.coefficient):
            raise InputError(f"alpha must be a finite number; got {self.coefficient}.")
        if type(self.operator) in _PROJECTING and not self.tensor.any():
            verb = self.operator.name.replace("affine", "steer along")
            raise InputError(f"{self.site.title} has a vector of zero, so no direction to {verb}.")

    @property
    def adds(self) -> bool:
        """Whether this is a fixed offset, whatever the activation and the prompt."""
        return type(self.operator) is Add and not self.conditions


Steering = Sequence[Intervention]  # applied in order; empty means unsteered


def conditions_of(items: Iterable[Intervention]) -> list[Condition]:
    return list(dict.fromkeys(condition for item in items for condition in item.conditions))


def decided(steering: Iterable[Intervention], met: Collection[Condition]) -> Steering:
    """What is done to a row whose prompt meets these conditions, and no others."""
    return tuple(replace(item, conditions=()) for item in steering if all(each in met for each in item.conditions))


@dataclass(frozen=True, eq=False)
class Readout:
    """Read sites of one kind, and project if there are directions.

    `positions` is a text's last token, the mean over its answer, or a negative index from its end.
    """

    sites: tuple[Site, ...]
    positions: Read = "last"
    directions: Float[Tensor, "site d_head"] | None = None


def inner_products(
    z: Float[Tensor, "*batch site d_head"], directions: Float[Tensor, "site d_head"]
) -> Float[Tensor, "*batch site"]:
    """Always in fp32: half precision drowns the differences that steering makes."""
    return (z.float() * directions.to(z.device, torch.float32)).sum(-1)


class Step(NamedTuple):
    """Edits that can be made at once. A site's steps run in the order of its interventions."""

    order: int
    positions: Positions
    action: Literal["add", "ablate"] | Intervention


# For each steering and head, an offset to add or a unit direction to ablate, which is zero to leave the head alone.
# Any other operator has a step for each intervention, and there the tensor marks the steerings that hold it.
Edits = dict[Step, Float[Tensor, "steering head d_head"] | Bool[Tensor, " steering"]]


def stack_edits(steerings: Sequence[Steering], shape: Shape) -> dict[Point, Edits]:
    """For each steered point, what each steering does there. `shape` gives the number of heads."""
    points: dict[Point, Edits] = {}
    for row, steering in enumerate(steerings):
        barriers: Counter[tuple[Point, int]] = Counter()
        for item in steering:
            if item.conditions:
                raise InputError("This measurement cannot take conditional steering.")
            point, head = item.site.point, item.site.head
            edits = points.setdefault(point, {})
            for action, tensor in _actions(item):
                # Offsets commute, so all those between two of a site's other edits share a step.
                barriers[point, head] += action != "add"
                step = Step(2 * barriers[point, head] - (action != "add"), item.positions, action)
                if action is item:
                    edits.setdefault(step, torch.zeros(len(steerings), dtype=torch.bool))[row] = True
                    continue
                if step not in edits:
                    n_heads = shape.at(point.layer)[0] if point.kind == "head" else 1
                    edits[step] = tensor.new_zeros(len(steerings), n_heads, len(tensor))
                edits[step][row, head] += tensor
    return {point: dict(sorted(points[point].items(), key=lambda edit: edit[0][:2])) for point in sorted(points)}


def _actions(item: Intervention) -> list[tuple[Any, Tensor]]:
    """Adding, ablating, clamping and affine steering reduce to two actions, which stack across heads and steerings."""
    if type(item.operator) is Affine:
        item = replace(item, operator=Clamp(), coefficient=item.operator.target(item.tensor, item.coefficient))
    if item.adds:
        return [("add", item.coefficient * item.tensor)]
    if type(item.operator) not in _PROJECTING:
        return [(item, item.tensor)]
    norm = item.tensor.norm()
    unit = item.tensor / norm
    return [("ablate", unit)] + ([("add", item.coefficient * unit / norm)] if type(item.operator) is Clamp else [])


def apply_edits(
    z: Float[Tensor, "batch pos head d_head"], edits: Edits, roles: Int[Tensor, "#batch pos"] | None
) -> Float[Tensor, "batch pos head d_head"]:
    """z + alpha * mu (Sec. 3), z - <z, u> u, or another operator, as a new tensor: a hook may have kept `z`."""
    for (_, positions, action), tensor in edits.items():
        tensor = tensor.to(z.device, z.dtype if action == "add" else torch.float32)
        tensor = tensor[:, None] if isinstance(action, str) else tensor.view(-1, 1, 1, 1)
        if positions != "all":
            assert roles is not None
            tensor = tensor * _selected(roles.to(z.device), positions)[:, :, None, None]
        if action == "add":
            z = z + tensor
        elif action == "ablate":
            z = (z - inner_products(z, tensor)[..., None] * tensor).to(z.dtype)
        else:
            z = _apply_operator(z, action, tensor.bool())
    return z


def _apply_operator(z: Tensor, item: Intervention, where: Bool[Tensor, "#batch #pos 1 1"]) -> Tensor:
    z, where = torch.broadcast_tensors(z, where)
    rows, tokens = where[..., 0, 0].nonzero(as_tuple=True)
    if not len(before := z[rows, tokens, item.site.head].float()):
        return z
    with torch.autocast(z.device.type, enabled=False):
        after = item.operator.to(z.device).apply(before, item.tensor.to(before), item.coefficient)
    if not isinstance(after, Tensor) or after.shape != before.shape:
        raise InputError(f"{type(item.operator).__name__}.apply must return a tensor in the shape of z.")
    z = z.clone()
    z[rows, tokens, item.site.head] = after.to(z.dtype)
    return z


def on_grid(edit: Callable[[Tensor], Tensor | None], activation: Tensor) -> Tensor | None:
    """`edit` sees `[batch, pos, head, width]`, also where the activation has no heads."""
    edited = edit(activation if activation.ndim == 4 else activation.unsqueeze(2))
    return None if edited is None else edited.view_as(activation)


def padded(values: Tensor, *size: int) -> Tensor:
    """With zeros added at the ends of its last axes, up to `size`."""
    gaps = [n for want, have in zip(size[::-1], values.shape[::-1], strict=False) for n in (0, want - have)]
    return torch.nn.functional.pad(values, gaps) if any(gaps) else values


def to_grid(values: Float[Tensor, "n site *rest"], shape: Shape) -> Float[Tensor, "n layer head *rest"]:
    """Each site's values in its place, and zeros where there is no site."""
    grid = values.new_zeros(len(values), *shape[:2], *values.shape[2:])
    grid[:, *grid_index(shape.all_heads())] = values
    return grid


def _selected(roles: Int[Tensor, "batch pos"], positions: Positions) -> Bool[Tensor, "batch pos"]:
    if positions == "prompt":
        return (roles == Role.PROMPT) | (roles == Role.LAST)
    return roles == (Role.LAST if positions == "last" else Role.GENERATED)


def last_real(mask: Int[Tensor, "batch pos"]) -> Int[Tensor, " batch"]:
    """Each row's last position that is not padding, whichever side is padded."""
    return ((mask != 0) * torch.arange(mask.shape[1], device=mask.device)).argmax(1)


def roles_of(prompt_mask: Int[Tensor, "batch prompt"], n_generated: int = 0) -> Int[Tensor, "batch pos"]:
    """The roles in a padded batch of prompts that is followed by `n_generated` tokens."""
    roles = (prompt_mask != 0).long().scatter(1, last_real(prompt_mask)[:, None], int(Role.LAST))
    return torch.nn.functional.pad(roles, (0, n_generated), value=int(Role.GENERATED))

"""What is done to a model, and what is read from it, as frozen data.

Data can be saved, batched and compiled to hooks; a closure cannot. The hook bundles and the engine
both apply interventions through `stack_edits` and `apply_edits`.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from isv_lens.core.errors import InputError, check_option
from isv_lens.core.sites import Point, Shape, Site

Positions = Literal["all", "last", "prompt", "generated"]
Operator = Literal["add", "ablate", "clamp"]
Read = Literal["last", "mean"] | int


class Role(IntEnum):
    """What a token is. Every position mode is a function of the role alone."""

    PAD = 0
    PROMPT = 1
    LAST = 2  # the prompt's last token
    GENERATED = 3  # sampled, or part of a given answer


@dataclass(frozen=True, eq=False)
class Intervention:
    """An edit of one site at some positions.

    `add` adds `coefficient * tensor`. `ablate` projects `tensor` out. `clamp` moves the activation along `tensor`
    until their inner product is `coefficient`.
    """

    site: Site
    tensor: Float[Tensor, " d_head"]
    coefficient: float
    positions: Positions = "all"
    operator: Operator = "add"

    def __post_init__(self) -> None:
        check_option("positions", self.positions, Positions)
        check_option("operator", self.operator, Operator)
        if not math.isfinite(self.coefficient):
            raise InputError(f"alpha must be a finite number; got {self.coefficient}.")
        if self.operator != "add" and not self.tensor.any():
            raise InputError(f"{self.site.title} has a vector of zero, which gives no direction to {self.operator}.")


Steering = Sequence[Intervention]  # applied in order; empty means unsteered


def describe(steerings: Sequence[Steering]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """All that the steerings' effect depends on, as a JSON record and arrays, for a cache key."""
    record = [[(str(i.site), i.coefficient, i.positions, i.operator) for i in steering] for steering in steerings]
    arrays = {
        f"{i} {j}": item.tensor.numpy(force=True)
        for i, steering in enumerate(steerings)
        for j, item in enumerate(steering)
    }
    return record, arrays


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
    operator: Literal["add", "ablate"]
    positions: Positions


Edits = dict[Step, Float[Tensor, "steering head d_head"]]  # offsets, or unit directions; zero leaves a head alone


def stack_edits(steerings: Sequence[Steering], shape: Shape) -> dict[Point, Edits]:
    """For each steered point, what each steering does there. `shape` gives the number of heads."""
    points: dict[Point, Edits] = {}
    for row, steering in enumerate(steerings):
        ablations: Counter[tuple[Point, int]] = Counter()
        for item in steering:
            point, head = item.site.point, item.site.head
            edits = points.setdefault(point, {})
            for operator, tensor in _primitives(item):
                # Offsets commute, so all those between two of a site's ablations share a step.
                ablations[point, head] += operator == "ablate"
                step = Step(2 * ablations[point, head] - (operator == "ablate"), operator, item.positions)
                if step not in edits:
                    edits[step] = tensor.new_zeros(
                        len(steerings), shape.n_heads if point.kind == "head" else 1, len(tensor)
                    )
                edits[step][row, head] += tensor
    return {point: dict(sorted(edits.items())) for point, edits in sorted(points.items())}


def _primitives(item: Intervention) -> list[tuple[Literal["add", "ablate"], Tensor]]:
    if item.operator == "add":
        return [("add", item.coefficient * item.tensor)]
    norm = item.tensor.norm()
    unit = item.tensor / norm
    return (
        [("ablate", unit)] if item.operator == "ablate" else [("ablate", unit), ("add", item.coefficient * unit / norm)]
    )


def apply_edits(
    z: Float[Tensor, "batch pos head d_head"], edits: Edits, roles: Int[Tensor, "#batch pos"] | None
) -> Float[Tensor, "batch pos head d_head"]:
    """z + alpha * mu (Sec. 3), or z - <z, u> u, as a new tensor: an earlier hook may have kept `z`."""
    for (_, operator, positions), tensor in edits.items():
        tensor = tensor.to(z.device, z.dtype if operator == "add" else torch.float32)[:, None]
        if positions != "all":
            assert roles is not None
            tensor = tensor * _selected(roles.to(z.device), positions)[:, :, None, None]
        z = z + tensor if operator == "add" else (z - inner_products(z, tensor)[..., None] * tensor).to(z.dtype)
    return z


def on_grid(edit: Callable[[Tensor], Tensor | None], activation: Tensor) -> Tensor | None:
    """`edit` sees `[batch, pos, head, width]`, also where the activation has no heads."""
    edited = edit(activation if activation.ndim == 4 else activation.unsqueeze(2))
    return None if edited is None else edited.view_as(activation)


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

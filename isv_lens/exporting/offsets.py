"""A bundle as what the formats need: edits at places in Hugging Face blocks, and their sums if they only add."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor, nn

from isv_lens.core.conditions import Condition
from isv_lens.core.errors import InputError, ModelError
from isv_lens.core.interventions import Intervention, Positions, stack_edits
from isv_lens.core.operators import Affine, Kernel, Subspace
from isv_lens.core.sites import Kind
from isv_lens.hooks import Bundle

MLP_NORMS = ("post_feedforward_layernorm", "post_mlp_layernorm")
# By architecture, the projection whose input is `hook_z`.
_HEAD_MODULES = (
    "self_attn.o_proj",
    "self_attn.out_proj",
    "self_attn.dense",
    "self_attention.dense",
    "attention.dense",
    "attn.c_proj",
    "attn.out_proj",
    "attn.attention.out_proj",
)


class Place(NamedTuple):
    layer: int
    kind: Kind
    positions: Positions


class Edit(NamedTuple):
    """Add each head's row to its output, or project that row out of it. A clamp is one of each."""

    place: Place
    action: str  # "add", "ablate", or the name of a curved operator
    tensor: Float[Tensor, "*head width"]  # rows to ablate have length one, or zero
    conditions: tuple[Condition, ...] = ()
    curved: Intervention | None = None  # whose vector the tensor then is


Offsets = dict[Place, Float[Tensor, " width"]]  # a layer's heads lie side by side


def edits_of(bundle: Bundle) -> list[Edit]:
    """In the order in which they are made at each place."""
    if not isinstance(bundle, Bundle):
        raise InputError(f"export takes a bundle, as iti or load_bundle gives; got {type(bundle).__name__}.")
    edits = []
    for part in bundle.only_steering("be exported"):
        for conditions, steering in part.runs:
            for point, steps in stack_edits([steering], part.shape).items():
                for (_, positions, action), tensor in steps.items():
                    edits.append(_edit(Place(point.layer, part.shape.kind, positions), action, tensor[0], conditions))
    if all(edit.action == "add" for edit in edits) and not any(
        _sums([edit for edit in edits if edit.conditions == same]) for same in {edit.conditions for edit in edits}
    ):
        raise InputError("This bundle adds nothing to the model, so there is nothing to export.")
    return edits


def _edit(place: Place, action: str | Intervention, tensor: Tensor, conditions: tuple[Condition, ...]) -> Edit:
    if isinstance(action, str):
        return Edit(place, action, tensor.detach().float().cpu(), conditions)
    if type(action.operator) not in (Kernel, Subspace):
        raise InputError(
            f"This bundle uses the operator {action.operator.name!r}, whose code no export carries: "
            "only additive steering and the other built-in operators can be exported."
        )
    return Edit(place, action.operator.name, action.tensor.detach().float().cpu(), conditions, action)


def check_format(bundle: Bundle, format: str) -> None:
    """For what only a script can do."""
    names = {Affine: "affine", Kernel: "kernel", Subspace: "manifold"}
    for item in bundle.interventions if format != "hooks" else ():
        if name := "conditional" if item.conditions else names.get(type(item.operator)):
            raise InputError(f"The {format} format cannot carry {name} steering. Use the hooks format.")


def fixed_offsets(edits: list[Edit], carrier: str) -> Offsets:
    """For a `carrier` that adds the same to every token."""
    if any(edit.action != "add" for edit in edits):
        raise InputError(
            f"{carrier} is a fixed offset, and what 'ablate' and 'clamp' do depends on the activation. "
            "Use the hooks format."
        )
    offsets = _sums(edits)
    if others := {place.positions for place in offsets} - {"all"}:
        raise InputError(
            f"{carrier} acts on every token, and this bundle steers only {min(others)!r} positions. "
            "Use the hooks format."
        )
    return offsets


def _sums(edits: list[Edit]) -> Offsets:
    sums: Offsets = {}
    for place, _, tensor, *_ in edits:
        sums[place] = tensor.flatten() + sums.get(place, 0)
    return {place: offset for place, offset in sorted(sums.items()) if offset.any()}


def find_module(block: nn.Module, paths: tuple[str, ...]) -> str | None:
    """The first of `paths` that the block has."""
    modules = dict(block.named_modules())
    return next((path for path in paths if path in modules), None)


def mlp_scale(block: nn.Module) -> float:
    """Granite scales its MLP's output, and the site is what the block then adds."""
    return getattr(block, "residual_multiplier", 1)


def head_module(block: nn.Module) -> str:
    if path := find_module(block, _HEAD_MODULES):
        return path
    raise ModelError(f"Cannot export head steering: no known output projection is in {type(block).__name__}.")

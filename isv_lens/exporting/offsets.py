"""A bundle as what every format needs: one vector for each place in a Hugging Face block."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from isv_lens.core.errors import InputError, ModelError
from isv_lens.core.interventions import Positions
from isv_lens.core.sites import Kind
from isv_lens.hooks import Bundle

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


Offsets = dict[Place, Float[Tensor, " width"]]  # a layer's heads lie side by side


def offsets_of(bundle: Bundle) -> Offsets:
    """The sum of what the bundle adds at each place. Anything but additive steering is refused."""
    if not isinstance(bundle, Bundle):
        raise InputError(f"export takes a bundle, as iti or load_bundle gives; got {type(bundle).__name__}.")
    offsets: Offsets = {}
    for part in bundle.only_steering("be exported"):
        for item in part.interventions:
            if not item.adds:
                raise InputError(
                    f"This bundle uses the operator {item.operator.name!r}, whose effect depends on the activation. "
                    "Every export format holds fixed offsets, so only additive steering can be exported."
                )
            place = Place(item.site.layer, item.site.kind, item.positions)
            total = offsets.setdefault(place, torch.zeros(part.shape.n_heads * part.shape.d_head))
            total.view(part.shape.size[1:])[item.site.head] += item.coefficient * item.tensor.detach().float().cpu()
    if not any(offset.any() for offset in offsets.values()):
        raise InputError("This bundle adds nothing to the model, so there is nothing to export.")
    return {place: offset for place, offset in sorted(offsets.items()) if offset.any()}


def check_everywhere(offsets: Offsets, carrier: str) -> None:
    if others := {place.positions for place in offsets} - {"all"}:
        raise InputError(
            f"{carrier} acts on every token, and this bundle steers only {min(others)!r} positions. "
            "Use the hooks format."
        )


def find_module(block: nn.Module, paths: tuple[str, ...]) -> str | None:
    """The first of `paths` that the block has."""
    modules = dict(block.named_modules())
    return next((path for path in paths if path in modules), None)


def head_module(block: nn.Module) -> str:
    if path := find_module(block, _HEAD_MODULES):
        return path
    raise ModelError(f"Cannot export head steering: no known output projection is in {type(block).__name__}.")

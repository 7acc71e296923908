"""What every method ends with: each model's activation as a sum of features, h_m = sum_j f_j^m d_j^m + the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from isv_lens.analyses.features.dictionary import Codes, Dictionary

Activations = Sequence[Float[Tensor, "token width"]]  # of each model, and after them a transcoder's input


class Coder(Protocol):
    """One of our dictionaries, or one from SAELens."""

    @property
    def decoders(self) -> tuple[Float[Tensor, "feature width"], ...]: ...

    def encode(self, rows: Tensor, /) -> Codes: ...

    def decode(self, codes: Codes, /) -> Tensor: ...


class Parts(NamedTuple):
    codes: Sequence[Codes]  # in each model
    reconstructions: Activations


@dataclass(frozen=True, eq=False)
class Basis:
    decoders: Sequence[Float[Tensor, "feature width"]]  # in each model
    split: Callable[[Activations], Parts]
    # The features are what the other model adds to the first, whose own activation is taken as given.
    relative: bool = False
    columns: dict[str, Any] = field(default_factory=dict)  # the method's own, for the table


def joint(dictionary: Dictionary) -> Basis:
    """A crosscoder: one code, and a decoder for each model."""

    def split(activations: Activations) -> Parts:
        codes = dictionary.encode(torch.cat(list(activations), 1))
        return Parts([codes, codes], dictionary.decode(codes).split(list(dictionary.widths), 1))

    return Basis(dictionary.decoders, split)


def separate(*coders: Coder, shifts: Sequence[Tensor | float] = (0.0, 0.0), **columns: Any) -> Basis:
    """Each model is encoded by itself, less its shift, with dictionaries whose features correspond."""

    def split(activations: Activations) -> Parts:
        sides = range(len(coders))
        codes = [coders[side].encode(activations[side] - shifts[side]) for side in sides]
        return Parts(codes, [coders[side].decode(codes[side]) + shifts[side] for side in sides])

    return Basis([coder.decoders[0] for coder in coders], split, columns=columns)


def difference_rows(activations: Activations) -> Tensor:
    first, second, *inputs = activations
    return torch.cat([*inputs, second - first], 1)


def added(dictionary: Dictionary) -> Basis:
    """A dictionary of the difference."""

    def split(activations: Activations) -> Parts:
        codes, first = dictionary.encode(difference_rows(activations)), activations[0]
        return Parts([torch.zeros_like(codes), codes], [first, first + dictionary.decode(codes)])

    return Basis(dictionary.decoders * 2, split, relative=True)

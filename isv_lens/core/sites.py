"""Where in a model we read and steer.

Each kind of site makes a `[layer, head, width]` grid. A layer's MLP output and its residual stream are each a
single wide column, so that one piece of code serves all three. Where layers are not alike, the grid is as large as the
largest of them, and holds zeros where there is no head or a narrower one.
"""

import operator
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from isv_lens.core.errors import InputError

Kind = Literal["head", "mlp", "resid"]  # in the order in which a layer computes them, which is also how they sort
# The residual stream as one reader gets it, ahead of any norm. For q it has a copy for each head, and for k and v a
# copy for each key-value head. These are points that the engine can edit and read, but no vectors are fitted there.
Input = Literal["q", "k", "v", "mlp_in"]
_HOOKS = {"head": "attn.hook_z", "mlp": "hook_mlp_out", "resid": "hook_resid_post", "mlp_in": "hook_mlp_in"}
_HOOKS |= {kind: f"hook_{kind}_input" for kind in "qkv"}


class Point(NamedTuple):
    """One hook point. Those of sites sort as they are computed."""

    layer: int
    kind: Kind | Input = "head"

    @property
    def name(self) -> str:
        return "hook_embed" if self == EMBEDDING else f"blocks.{self.layer}.{_HOOKS[self.kind]}"


EMBEDDING = Point(-1, "resid")  # the token embeddings, which come before every layer


class Site(NamedTuple):
    """A place in a grid. Layers and heads count from 0; the sites of one kind sort as they are computed."""

    layer: int
    head: int = 0

    @property
    def kind(self) -> Kind:
        return next(kind for kind, own in SITES.items() if isinstance(self, own))

    @property
    def point(self) -> Point:
        return Point(self.layer, self.kind)

    @property
    def columns(self) -> dict[str, Any]:
        """How a table names it."""
        return self._asdict() | ({} if self.kind == "head" else {"site": self.kind})

    @property
    def title(self) -> str:
        """How a sentence or a figure names it: always with the name that tables show and options take."""
        return f"Head {self}" if self.kind == "head" else str(self)

    def __str__(self) -> str:
        return f"{self.layer}.{self.head}" if self.kind == "head" else f"{self.kind}.{self.layer}"

    def __eq__(self, other: object) -> bool:
        """Sites of different kinds differ. A plain `(layer, head)` names no kind, and equals a site of any."""
        return not (isinstance(other, Site) and type(other) is not type(self)) and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return tuple.__hash__(self)


class Head(Site):
    """One attention head's output, ahead of the output projection: `hook_z`."""


class Mlp(Site):
    """What a layer's MLP adds to the residual stream: `hook_mlp_out`."""


class Resid(Site):
    """The residual stream after a layer: `hook_resid_post`."""


SITES: dict[Kind, type[Site]] = {"head": Head, "mlp": Mlp, "resid": Resid}
SiteLike = tuple[int, int] | str | int  # a number is a layer, for the kinds that have no heads


class Shape(NamedTuple):
    """The size of a model's grid of one kind of site."""

    n_layers: int
    n_heads: int
    d_head: int
    kind: Kind = "head"
    layers: tuple[tuple[int, int], ...] = ()  # each layer's number of heads and their width, unless all are alike

    @classmethod
    def of(cls, layers: Iterable[Iterable[int]], kind: Kind = "head") -> "Shape":
        """From each layer's number of heads and their width."""
        sizes = tuple((count, width) for count, width in layers)
        n_heads, d_head = map(max, zip(*sizes, strict=True))
        return cls(len(sizes), n_heads, d_head, kind, sizes if len(set(sizes)) > 1 else ())

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Shape":
        shape = cls(*fields)
        return cls.of(map(shape.at, range(shape.n_layers)), shape.kind)  # JSON has no tuples

    def __str__(self) -> str:
        if self.layers:
            widths = " or ".join(map(str, sorted({width for count, width in self.layers if count})))
            return f"{self.n_layers} layers with {self.n_sites} heads in {len(self.occupied)} of them, {widths} wide"
        parts = f"{self.n_heads} heads" if self.kind == "head" else f"one {self.kind} site"
        return f"{self.n_layers} layers of {parts}, each {self.d_head} wide"

    @property
    def size(self) -> tuple[int, int, int]:
        return self.n_layers, self.n_heads, self.d_head

    @property
    def noun(self) -> str:
        return noun_of(self.kind)

    @property
    def n_sites(self) -> int:
        return sum(self.at(layer)[0] for layer in range(self.n_layers))

    @property
    def occupied(self) -> list[int]:
        """The layers that have sites."""
        return [layer for layer in range(self.n_layers) if self.at(layer)[0]]

    def at(self, layer: int) -> tuple[int, int]:
        """How many sites a layer has, and their width."""
        return self.layers[layer] if self.layers else (self.n_heads, self.d_head)

    def width(self, site: Site) -> int:
        return self.at(site.layer)[1]

    def all_heads(self) -> tuple[Site, ...]:
        return tuple(SITES[self.kind](layer, head) for layer in self.occupied for head in range(self.at(layer)[0]))

    def head(self, value: SiteLike) -> Site:
        """`value` as a site of this grid."""
        site = as_head(value, self.kind)
        if not (0 <= site.layer < self.n_layers and 0 <= site.head < self.n_heads):
            heads = f" and heads 0 to {self.n_heads - 1}" * (self.kind == "head")
            raise InputError(f"{site.title} is out of range: the model has layers 0 to {self.n_layers - 1}{heads}.")
        if not (count := self.at(site.layer)[0]):
            layers = ", ".join(map(str, self.occupied))
            raise InputError(f"{site.title} does not exist: the model has attention heads only in layers {layers}.")
        if site.head >= count:
            raise InputError(f"{site.title} is out of range: its layer has heads 0 to {count - 1}.")
        return site

    def heads(self, values: SiteLike | Iterable[SiteLike]) -> tuple[Site, ...]:
        """One site or many, as distinct sites of this grid in the order given."""
        sites = tuple(self.head(site) for site in as_heads(values, self.kind))
        if not sites:
            raise InputError(f"No {self.noun}s were given.")
        if len(set(sites)) < len(sites):
            raise InputError(f"{next(site for site in sites if sites.count(site) > 1).title} is given twice.")
        return sites


def as_head(value: Any, kind: Kind = "head") -> Site:
    if isinstance(value, Site):
        if value.kind != kind:
            hint = " The heads in which the response is read have their vectors in `vectors.readers`."
            raise InputError(f"{value.title} is not a {kind} site.{hint * (value.kind == 'head')}")
        return value
    if isinstance(value, str):
        if match := re.fullmatch(r"(\d+)\.(\d+)" if kind == "head" else rf"(?:{kind}\.)?(\d+)", value.strip()):
            return SITES[kind](*map(int, match.groups()))
    else:
        try:
            if kind != "head":
                return SITES[kind](operator.index(value))
            layer, head = map(operator.index, value)
            return Head(layer, head)
        except TypeError, ValueError:
            pass
    if kind != "head":
        raise InputError(f"{value!r} is not a {kind} site. Give its layer, as in 12.")
    raise InputError(f"{value!r} is not a head. Give its layer and head, as in (12, 3) or '12.3'.")


def as_heads(values: Any, kind: Kind = "head") -> tuple[Site, ...]:
    """One site, an iterable of sites, or text such as `"12.3,14.0"`."""
    values = values.split(",") if isinstance(values, str) else values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Site) or not isinstance(values, Iterable):
        return (as_head(values, kind),)
    items = list(values)
    if kind != "head" and isinstance(values, tuple) and len(items) == 2 and not isinstance(items[0], Iterable):
        raise InputError(f"{values} names a head, but these are {kind} vectors. For two layers, give a list: {items}.")
    if kind == "head" and items and not isinstance(items[0], Iterable):
        items = [tuple(items)]
    return tuple(as_head(item, kind) for item in items)


def noun_of(kind: Kind) -> str:
    return "head" if kind == "head" else "layer"


def site_of(row: Any) -> Site:
    """The site that a table's row names."""
    return SITES[getattr(row, "site", "head")](int(row.layer), int(row.head))


def grid_index(sites: Iterable[Site]) -> tuple[list[int], list[int]]:
    """The index that picks `sites` out of a `[layer, head, ...]` array."""
    sites = list(sites)
    return [site.layer for site in sites], [site.head for site in sites]

"""The parts of a model that read the residual stream."""

from typing import Literal, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from isv_lens.core.errors import ModelError
from isv_lens.core.sites import Head, Mlp, Point, Site
from isv_lens.models.adapter import ModelAdapter
from isv_lens.models.layers import only_attends

ATTENTION: tuple[Literal["q", "k", "v"], ...] = ("q", "k", "v")


class Reader(NamedTuple):
    """A head's query, key or value; an MLP; or the logits, which read the stream after the last layer."""

    layer: int
    kind: Literal["q", "k", "v", "mlp_in", "resid"]
    head: int = 0

    @property
    def point(self) -> Point:
        return Point(self.layer, self.kind)

    @property
    def site(self) -> Site:
        """Whose output it shapes. The logits have none."""
        return Head(self.layer, self.head) if self.kind in ATTENTION else Mlp(self.layer)

    @property
    def columns(self) -> dict[str, str | int]:
        """How a table names it. A spreadsheet reads 20.10 as 20.1, so its layer and head stand apart too."""
        name = "logits" if self.kind == "resid" else str(self.site)
        route, head = (self.kind, self.head) if self.kind in ATTENTION else ("", -1)
        return {"reader": name, "route": route, "reader_layer": self.layer, "reader_head": head}


def check_readers(lm: ModelAdapter) -> None:
    """A slope is split among heads and MLPs alone, so nothing else may read the stream."""
    if lm.hugging_face and not only_attends(lm.hugging_face):
        raise ModelError("This model cannot be explained: it has layers that are not plain softmax attention.")
    if lm.shape.layers or Point(0, "q").name not in lm.model.hook_dict:
        raise ModelError("This model has no separate inputs for its readers, so it cannot be explained.")


def readers_after(lm: ModelAdapter, site: Site, last_attention: int | None) -> list[Reader]:
    """All that read what `site` writes, in order: up to one layer's attention, or else up to the logits."""
    n_layers, n_heads = lm.shape[:2]
    # In a parallel block, the MLP reads the stream from before its layer's attention.
    sees_heads = not getattr(lm.model.cfg, "parallel_attn_mlp", False)
    readers = [Reader(site.layer, "mlp_in")] * (site.kind == "head" and sees_heads)
    for layer in range(site.layer + 1, n_layers):
        readers += [Reader(layer, kind, head) for kind in ATTENTION for head in range(n_heads)]
        if layer == last_attention:
            return readers
        readers.append(Reader(layer, "mlp_in"))
    return [*readers, Reader(n_layers - 1, "resid")] if last_attention is None else []


def group_size(lm: ModelAdapter, kind: str) -> int:
    """How many heads share one copy of the stream at a kind of input: with grouped queries, several share a key."""
    config = lm.model.cfg
    grouped = kind in ("k", "v") and not getattr(config, "ungroup_grouped_query_attention", False)
    return config.n_heads // (getattr(config, "n_key_value_heads", None) or config.n_heads) if grouped else 1


def group_members(z: Tensor, size: int, member: int) -> Bool[Tensor, "head 1"]:
    """Of the heads in `z`, the one in that place of each group. No two of them share a key."""
    return (torch.arange(z.shape[2], device=z.device) % size == member)[:, None]

"""A KV cache that grows in place. Transformers' own copies itself at every step, which halves a CPU's rate."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

_ROOM = 32  # tokens that are added at a time


class _GrowingLayer(DynamicLayer):
    """It keeps every token, also in a layer with a sliding window: the mask applies that."""

    def update(
        self, keys: Float[Tensor, "row head new d"], values: Float[Tensor, "row head new d"], *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._buffers = [new[:, :, :0] for new in (keys, values)]
        end = start + keys.shape[2]
        for i, (old, new) in enumerate(zip(self._buffers, (keys, values), strict=True)):
            if end > old.shape[2]:
                self._buffers[i] = new.new_empty(*new.shape[:2], end + _ROOM, new.shape[3])
                self._buffers[i][:, :, :start] = old[:, :, :start]
            self._buffers[i][:, :, start:end] = new
        return self._show(end)

    def reorder_cache(self, rows: Int[Tensor, " kept"]) -> None:
        """Only the rows that change their place are copied."""
        rows = rows.to(self.keys.device)
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for buffer in self._buffers:
            buffer[moved] = buffer[rows[moved]]
        self._buffers = [buffer[: len(rows)] for buffer in self._buffers]
        self._show(self.get_seq_length())

    def keep_last(self, length: int) -> None:
        start = self.get_seq_length() - length
        self._buffers = [buffer[:, :, start:] for buffer in self._buffers]
        self._show(length)

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)
        return self.keys, self.values


def growing_cache() -> Any:
    return Cache(layer_class_to_replicate=_GrowingLayer)


def unpacked(packed: Sequence[Any], places: Int[Tensor, "row token"]) -> Any:
    """A cache with a row for each text, from caches of one row each. `places` counts through them all."""
    return _rebuilt(packed, lambda parts: torch.cat(parts, dim=2)[0][:, places.to(parts[0].device)].transpose(0, 1))


def stacked(caches: Sequence[Any], length: int) -> Any:
    """The rows of them all, padded on the left."""
    return _rebuilt(caches, lambda parts: torch.cat([F.pad(x, (0, 0, length - x.shape[2], 0)) for x in parts]))


def _rebuilt(caches: Sequence[Any], join: Callable[[list[Tensor]], Float[Tensor, "row head token d"]]) -> Any:
    """They are emptied on the way, so that no more than one layer is held twice."""
    cache = growing_cache()
    for i in range(len(caches[0].layers)):
        layers = [part.layers.pop(0) for part in caches]
        cache.update(*(join([getattr(layer, name) for layer in layers]) for name in ("keys", "values")), i)
    return cache

"""Fused attention over a prefix tree that lies in one row, as a transformers attention function.

The row is cut into blocks of queries. In depth-first order, all that a block can see outside itself
is the path from the root to its first token. So each block attends to that path and to itself, and
the cost follows the length of the texts, not that of the row.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor
from transformers import AttentionInterface

from isv_lens.engine.packing import Batch

NAME = "isv_lens_tree"
_LONG = 512  # from here on, a text that is alone in its row repays a way of its own
_RAGGED = 192  # from here on, a CPU takes the blocks one by one


@dataclass(frozen=True)
class _Blocks:
    """Consecutive blocks that are attended in one call."""

    count: int
    keys: Int[Tensor, " block_key"]
    mask: Float[Tensor, "block 1 query key"]


def tree_attention(
    module: Any,
    query: Float[Tensor, "copy head token d_head"],
    key: Float[Tensor, "copy kv_head token d_head"],
    value: Float[Tensor, "copy kv_head token d_head"],
    attention_mask: None,
    *,
    tree: Batch,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "copy token head d_head"], None]:
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise NotImplementedError(f"fused attention has no {name}")
    copies, n_heads, n_tokens, _ = query.shape
    if query.device.type != "cpu":  # not all fused GPU kernels take grouped queries
        key, value = (x.repeat_interleave(n_heads // x.shape[1], dim=1) for x in (key, value))
    attend = partial(F.scaled_dot_product_attention, scale=scaling, enable_gqa=key.shape[1] != n_heads)
    window = _window(module, options)
    if _is_long_text(tree) and (window or n_tokens) >= n_tokens:  # a mask would grow with the square of its length
        return attend(query, key, value, is_causal=True).transpose(1, 2), None
    setup = (NAME, window, copies, query.device, query.dtype)
    if setup not in tree.cache:
        tree.cache[setup] = _blocks(tree, *setup[1:])
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    runs: list[_Blocks] = tree.cache[setup]
    size, key, value = runs[0].mask.shape[2], key.contiguous(), value.contiguous()
    queries = F.pad(query, (0, 0, 0, 0, 0, -n_tokens % size)).split([run.count * size for run in runs], dim=1)

    def in_blocks(x: Float[Tensor, "copy token head d_head"], count: int) -> Tensor:
        return rearrange(x, "copy (block n) head d -> (copy block) head n d", block=count)

    parts = []
    for run, q in zip(runs, queries, strict=True):
        k, v = (in_blocks(x.index_select(1, run.keys), run.count) for x in (key, value))
        z = attend(in_blocks(q, run.count), k, v, run.mask)
        parts.append(rearrange(z, "(copy block) head n d -> copy (block n) head d", copy=copies))
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))[:, :n_tokens], None


def _is_long_text(tree: Batch) -> bool:
    return len(tree.paths) == 1 and len(tree.tokens) > _LONG


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """How far back this layer sees. Most models pass it; the rest leave it to the mask that we replace."""
    if "sliding_window" in options:
        return options["sliding_window"]
    kinds = getattr(module.config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)


def _blocks(tree: Batch, window: int | None, copies: int, device: torch.device, dtype: torch.dtype) -> list[_Blocks]:
    n_tokens = len(tree.tokens)
    reach = window if window and _is_long_text(tree) else max(map(len, tree.paths))
    # One call pads every block's keys to the longest path. On a CPU, calls are cheap beside that waste.
    one_by_one = device.type == "cpu" and reach >= _RAGGED
    # The size keeps the gathered keys within a few times the row.
    size = max(64, reach // 128 * 16) if one_by_one else max(32, reach // 64 * 16)
    n_blocks = -(-n_tokens // size)
    # A token's descendants run up to its `end`. Tokens added to fill the last block see only themselves.
    end, depth = np.arange(n_blocks * size), np.zeros(n_blocks * size, dtype=np.int64)
    above: dict[int, list[int]] = {}
    for path in tree.paths:
        end[path], depth[path] = np.maximum(end[path], path[-1]), np.arange(len(path))
        above |= {token // size: path[max(0, i - reach) : i] for i, token in enumerate(path) if token % size == 0}

    width = -(-max(map(len, above.values())) // 8) * 8  # GPU kernels want the mask aligned
    queries = np.arange(n_blocks * size).reshape(n_blocks, size)
    keys = np.concatenate([np.full((n_blocks, width), -1), queries], axis=1)
    for block, path in above.items():
        keys[block, : len(path)] = path
    q, k = queries[:, :, None], keys[:, None, :]
    visible = (k >= 0) & (k <= q) & (q <= end[k])
    if window:
        visible &= depth[k] > depth[q] - window

    mask = torch.where(torch.from_numpy(visible).to(device), 0.0, -torch.inf).to(dtype)

    def run(blocks: slice, columns: Any) -> _Blocks:
        gathered = torch.from_numpy(keys[blocks, columns].clip(0, n_tokens - 1).ravel()).to(device)
        masks = repeat(mask[blocks, :, columns], "block q k -> (copy block) 1 q k", copy=copies)
        return _Blocks(len(keys[blocks]), gathered, masks)

    if one_by_one:
        return [run(slice(block, block + 1), keys[block] >= 0) for block in range(n_blocks)]
    return [run(slice(None), slice(None))]


AttentionInterface.register(NAME, tree_attention)

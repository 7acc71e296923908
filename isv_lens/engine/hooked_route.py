"""The packed route on a `HookedTransformer`, whose attention knows only rows of text.

Each pass runs a shallow copy of the model, which has the same weights and hook points, but attention over the tree.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from isv_lens.engine.packing import Batch
from isv_lens.engine.routes import Checkpoint, PaddedRoute
from isv_lens.engine.tree_attention import tree_attention
from isv_lens.models.adapter import ModelAdapter

# These change the attention scores, or read a row's length.
_UNPACKABLE = ("use_dynamic_ntk_rope", "use_logn_attn", "use_attention_sinks")


def can_pack(lm: ModelAdapter) -> bool:
    cfg = lm.model.cfg
    plain_scores = not any(getattr(cfg, name, False) for name in _UNPACKABLE) and (cfg.attn_scores_soft_cap or 0) <= 0
    return plain_scores and cfg.positional_embedding_type in ("standard", "rotary")


@dataclass(frozen=True)
class HookedRoute(PaddedRoute):
    resumes: bool = True
    packs = True

    def _forward(self, batch: Batch, start: Checkpoint | None, copies: int, **options: Any) -> Tensor:
        model, layer = self.lm.model, start.layer if start else 0
        if start:
            residual = start.residual.expand(copies, -1, -1)
        else:
            residual = model.hook_embed(model.embed(batch.tokens.expand(copies, -1)))
            if model.cfg.positional_embedding_type == "standard":
                residual = residual + model.W_pos[batch.positions]
        blocks = list(model.blocks)
        blocks[layer:] = [_replaced(block, attn=_over_tree(block.attn, batch)) for block in blocks[layer:]]
        return _replaced(model, blocks=nn.ModuleList(blocks))(residual, start_at_layer=layer, **options)


def _replaced[M: nn.Module](module: M, **children: nn.Module) -> M:
    copied = copy(module)
    vars(copied).update(_modules=module._modules | children, _buffers=dict(module._buffers))
    return copied


def _over_tree(original: Any, tree: Batch) -> nn.Module:
    """The layer's own projections, norms and rotation, with fused attention in place of its scores and pattern."""
    attention, waiting = _replaced(original), list[Tensor]()
    cfg, hook_z = original.cfg, original.hook_z
    if cfg.positional_embedding_type == "rotary":  # it rotates the nth token by the nth row of these tables
        if (longest := max(map(len, tree.paths))) > len(attention.rotary_cos):
            attention._extend_rotary_embeddings(longest)
        positions = tree.positions.to(attention.rotary_cos.device)
        attention.rotary_cos, attention.rotary_sin = attention.rotary_cos[positions], attention.rotary_sin[positions]
    scaling, window = 1 / float(original.attn_scale), cfg.window_size if original.attn_type == "local" else None

    def keep(query: Tensor, key: Tensor) -> Tensor:
        waiting.extend((query, key))
        return query.new_zeros(1, 1, 1, 1)

    def attend(value: Float[Tensor, "copy token kv_head d_head"], pattern: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (*waiting, value))
        waiting.clear()
        return hook_z(tree_attention(original, q, k, v, None, tree=tree, scaling=scaling, sliding_window=window)[0])

    vars(attention).update(
        calculate_attention_scores=keep, apply_causal_mask=lambda scores, *_: scores, calculate_z_scores=attend
    )
    return attention

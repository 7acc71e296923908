"""How a model's layers differ: which have heads and of what size, and what they pass on beside the residual stream."""

from typing import Any

from isv_lens.core.errors import ModelError
from isv_lens.core.sites import Point, Shape
from isv_lens.models.bridge import is_bridge, plain_modules, value_width

_SOFTMAX = {"full_attention", "sliding_attention"}
_WITHOUT_HEADS = {"linear_attention", "conv", "mamba", "recurrent", "mlp", "moe"}
# Their recurrent layers zero a padded token's input, and stay at rest while that is zero.
_RESTING = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe", "olmo_hybrid"}
_RESTING |= {"bamba", "falcon_h1", "granitemoehybrid", "jamba"}


def shape_of(model: Any) -> Shape:
    """The heads of a TransformerLens model: those that have a `hook_z`."""
    cfg, points = model.cfg, model.hook_dict
    if not is_bridge(model):
        return Shape(cfg.n_layers, cfg.n_heads, cfg.d_head)

    def heads(layer: int) -> tuple[int, int]:
        if (point := points.get(Point(layer).name)) is None:
            return 0, 0
        split = point.hook_conversion
        count, width = getattr(split, "n_heads", cfg.n_heads), getattr(split, "d_head", cfg.d_head)
        if value_width(model.blocks[layer]) not in (None, width):
            raise ModelError("This bridge's hook_z cuts the heads in the wrong places. Load the model with load_model.")
        return count, width

    return Shape.of(map(heads, range(cfg.n_layers)))


def planned_shape(config: Any) -> Shape:
    """`shape_of`, from a Hugging Face text config alone."""
    kinds, counts = _kinds(config), getattr(config, "num_attention_heads_per_layer", None)

    def heads(layer: int) -> tuple[int, int]:
        if kinds and kinds[layer] in _WITHOUT_HEADS:
            return 0, 0
        own = config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config
        count = counts[layer] if counts else own.num_attention_heads
        return count, getattr(own, "v_head_dim", None) or getattr(own, "head_dim", None) or own.hidden_size // count

    return Shape.of(map(heads, range(config.num_hidden_layers)))


def only_attends(model: Any) -> bool:
    """Whether a Hugging Face model's tokens meet in nothing but softmax attention, over all before them or a window."""
    return not model._is_stateful and set(_kinds(model.config.get_text_config())) <= _SOFTMAX


def pads_exactly(model: Any) -> bool:
    """Whether masked padding ahead of a text leaves that text as it is alone."""
    if only_attends(model):
        return True
    inputs = (module for name, module in plain_modules(model) if name.endswith("in_proj"))
    unbiased = all(getattr(module, "bias", None) is None for module in inputs)
    return unbiased and model.config.get_text_config().model_type in _RESTING


def own_attention(model: Any) -> str:
    """The fastest of Hugging Face's kinds of attention that is exact here. The fused one has no sinks or soft caps."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and model._can_set_attn_implementation() and not capped else "eager"


def last_start(config: Any) -> int:
    """The highest layer at which a pass can resume. Gemma's last layers take their keys and values from lower ones."""
    if "indexed_attention" in _kinds(config):  # a layer may take its choice of tokens from any below it
        return 0
    n_own = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    if n_own == config.num_hidden_layers:
        return n_own
    return min({kind: layer for layer, kind in enumerate(_kinds(config)[:n_own])}.values())


def _kinds(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())

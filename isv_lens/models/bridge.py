"""Putting a `TransformerBridge` around a Hugging Face model, and taking the plain model back out."""

import copy
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from isv_lens.core.errors import ModelError, first_line
from isv_lens.core.sites import Point
from isv_lens.models.quantized import check_quantized

# TransformerLens lists the first only inside its multimodal model, and the second in an older spelling.
_BUILT_LIKE = {"Gemma4UnifiedForCausalLM": "Gemma4ForCausalLM", "PhimoeForCausalLM": "PhiMoEForCausalLM"}


def bridge_is_sound() -> bool:
    return Version(version("transformer-lens")).release >= (4, 5)


def is_a(model: object, class_name: str) -> bool:
    """`isinstance`, for a class that may not be installed."""
    return any(kind.__name__ == class_name for kind in type(model).__mro__)


def is_bridge(model: object) -> bool:
    return is_a(model, "TransformerBridge")


def check_bridge(model: Any) -> None:
    if not bridge_is_sound():
        raise ModelError(
            f"The TransformerBridge of TransformerLens {version('transformer-lens')} gives wrong numbers on "
            "some models. Use a HookedTransformer, as load_model gives, or upgrade to TransformerLens 4.5."
        )
    if not hasattr(model, "original_model"):
        raise ModelError("This bridge runs on a server, and isv-lens needs the weights in this process.")
    check_decoder(model.original_model.config, model.cfg.model_name)
    check_quantized(model.original_model)


def decoder_of(model: Any) -> Any:
    """A Hugging Face model's language model, without its head. ModernBERT calls its unembedding the decoder."""
    return model.base_model if (decoder := model.get_decoder()) is model.get_output_embeddings() else decoder


def check_decoder(config: Any, name: str) -> None:
    """Refuse all but decoder-only language models with attention heads."""
    from transformers.models.auto import modeling_auto as auto

    text = config.get_text_config()
    if getattr(config, "is_encoder_decoder", False):
        reason = "an encoder-decoder model"
    elif config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        reason = "an encoder"
    elif not getattr(text, "num_attention_heads", None):
        reason = "a model without attention heads"
    elif getattr(text, "use_bidirectional_attention", False) in (True, "all"):
        reason = "a model that attends in both directions"
    elif text.model_type == "jetmoe":
        reason = "a model whose heads are chosen anew for each token"
    else:
        return
    raise ModelError(f"{name} is {reason}; isv-lens needs a decoder-only language model with attention.")


def build_bridge(model: Any, tokenizer: Any, name: str) -> Any:
    """A bridge around `model`. TransformerLens edits both the model and the tokenizer that it is given."""
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    device = "cpu" if model.device.type == "meta" else model.device  # offloaded weights
    try:
        # The bridge's attention adds the mask to its scores, as eager attention does.
        model.set_attn_implementation("eager")
        bridge = build_bridge_from_module(
            model,
            _BUILT_LIKE.get(type(model).__name__, type(model).__name__),
            hf_config=model.config,
            tokenizer=tokenizer,
            model_name=name,
        )
        _mend_latent_heads(bridge)
        tokens = torch.zeros(1, 2, dtype=torch.long, device=device)
        with torch.no_grad():  # a part that the bridge expects, and this config lacks, shows only in a pass
            bridge(tokens, attention_mask=torch.ones_like(tokens))
    except (ValueError, RuntimeError, AttributeError, TypeError, ImportError) as error:
        raise ModelError(f"TransformerLens cannot wrap {name}: {first_line(error)}") from error
    return bridge


def value_width(block: Any) -> int | None:
    """In latent attention, as in DeepSeek, a head's output has a width of its own."""
    attention = block._modules.get("attn")
    return None if attention is None else getattr(unwrapped(attention), "v_head_dim", None)


def _mend_latent_heads(bridge: Any) -> None:
    """TransformerLens cuts their `hook_z` by the width of the rotary part of a key."""
    points = bridge.hook_dict
    for layer, block in enumerate(bridge.blocks):
        if (width := value_width(block)) and (split := getattr(points.get(Point(layer).name), "hook_conversion", None)):
            split.n_heads, split.d_head = bridge.cfg.n_heads, width


def unwrapped(module: nn.Module) -> nn.Module:
    """The Hugging Face module inside one of the bridge's components."""
    while (inner := module._modules.get("_original_component")) is not None:
        module = inner
    return module


def plain_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, without anything that a bridge added."""
    module = unwrapped(module)
    yield name, module
    for key, child in module.named_children():
        yield from plain_modules(child, f"{name}.{key}".removeprefix("."))


def share_weights(model: nn.Module, copies: dict[int, Any] | None = None) -> Any:
    """A copy of a Hugging Face model on the same weights, frozen, with any bridge components taken out.

    Its modules and config are its own, so that it can be edited freely. `copies` is filled with the
    copy of each module, by the `id` of the original.
    """
    copies = {} if copies is None else copies
    for _, module in plain_modules(model):
        if any(not weight.is_floating_point() for weight in module.parameters(recurse=False)):
            copies[id(module)] = module  # quantised, with state of its own that must not be duplicated
            continue
        for weight in module.parameters(recurse=False):
            copies.setdefault(id(weight), nn.Parameter(weight.data, requires_grad=False))
        copies.update((id(buffer), buffer) for buffer in module.buffers(recurse=False))

    def copy_inside_out(module: nn.Module) -> None:
        inner = unwrapped(module)
        for child in inner.children():
            copy_inside_out(child)
        if inner is not module:
            copies[id(module)] = copy.deepcopy(inner, copies)

    copy_inside_out(model)
    return copy.deepcopy(model, copies).eval()

"""Offsets as biases, in a form that no server drops. docs/export.md gives the evidence for each architecture.

Adding v to a projection's input adds W v to its output, so a head's offset becomes a bias of the output projection.
A head's attention weights sum to one, so its offset can also be a bias of its values, if no other head reads them.
An offset on the MLP or the residual becomes a bias of the MLP's last projection, unless a norm follows that.
"""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from isv_lens.core.errors import ModelError
from isv_lens.exporting.offsets import Offsets, Place, find_module, head_module, mlp_scale
from isv_lens.exporting.recipe import MLP_MODULES, Recipe, normalises_mlp, skeleton
from isv_lens.exporting.shards import Changes
from isv_lens.exporting.steering import blocks_of

# By `model_type`. Add to these only after reading the architecture in vLLM and llama.cpp: all others are renamed.
_KEPT_BY_BOTH = ("llama", "granite", "gpt2", "gpt_neox", "phi")
_REFUSED_BY_LLAMA_CPP = ("gemma2", "gemma3_text")  # and kept by vLLM
_VALUES_KEPT_BY_BOTH = ("qwen2", "qwen3", "qwen3_moe")  # none has attention sinks, or a norm on its values

_WINDOW_SETTINGS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_OTHER_DEFAULTS = ("bos_token_id", "eos_token_id", "max_position_embeddings")  # in Llama than in Qwen 2
_AS_LLAMA = "The checkpoint is declared as a Llama, which is Qwen 2's architecture with room for more biases."
_NO_LLAMA_CPP = "llama.cpp refuses to load a conversion of this checkpoint: its Gemma has no output bias."
_RENAMED = (
    "vLLM and llama.cpp are not known to keep these biases, so the config names an architecture that both refuse. "
    "Do not change it back. To try vLLM's transformers backend, which keeps them, pass "
    """--hf-overrides '{"architectures": ["TransformersForCausalLM"]}'."""
)


def plan_biases(config: Any, offsets: Offsets) -> Recipe:
    text = config.get_text_config()
    name, before = text.model_type, skeleton(config, {})
    if name == "qwen2" and _is_a_llama(text):
        settings = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "attention_bias": True}
        settings |= {key: getattr(text, key) for key in _OTHER_DEFAULTS}
        return _in_outputs(config, before, offsets, settings, dropped=_WINDOW_SETTINGS, cautions=(_AS_LLAMA,))
    if name in _VALUES_KEPT_BY_BOTH and all(place.kind == "head" for place in offsets):
        return _in_values(config, before, offsets)
    if name in _KEPT_BY_BOTH:
        return _in_outputs(config, before, offsets, {})
    if name in _REFUSED_BY_LLAMA_CPP:
        return _in_outputs(config, before, offsets, {}, cautions=(_NO_LLAMA_CPP,))
    return _in_outputs(config, before, offsets, {}, renamed=True, cautions=(_RENAMED,))


def _is_a_llama(config: Any) -> bool:
    """Llama has neither sliding windows nor the chunked attention that vLLM gives the long-context Qwens."""
    return "sliding_attention" not in config.layer_types and not getattr(config, "dual_chunk_attention_config", None)


def _in_outputs(config: Any, before: nn.ModuleList, offsets: Offsets, settings: dict[str, Any], **rest: Any) -> Recipe:
    """Build the architecture with and without its bias flags, and see what it then has."""
    name = config.get_text_config().model_type
    paths = {place: _output_module(before[place.layer], place, name) for place in offsets}
    lacking = {place.kind for place, path in paths.items() if not _has_bias(before[place.layer], path)}
    settings = settings | {"attention_bias" if kind == "head" else "mlp_bias": True for kind in sorted(lacking)}
    after = skeleton(config, settings)
    for place, path in paths.items():
        if not _has_bias(after[place.layer], path):
            raise ModelError(
                f"The config of {name} cannot declare a bias on {path or 'its MLP'}, so the checkpoint would "
                "reload unsteered. Use the hooks format."
            )

    def changes(plain: Any) -> Changes:
        blocks, biases = blocks_of(plain), dict[str, Tensor]()
        for place, offset in offsets.items():
            if place.kind == "head":
                module = blocks[place.layer].get_submodule(paths[place])
                weight = module.get_parameter("weight").detach().cpu().float()
                offset = weight @ offset if isinstance(module, nn.Linear) else offset @ weight  # GPT-2 stores W^T
            else:
                offset = offset / mlp_scale(blocks[place.layer])
            key = f"{place.layer}.{paths[place]}.bias"
            biases[key] = offset + biases.get(key, 0)
        return Changes({key: partial(_add, bias) for key, bias in biases.items()}, _zeros(before, after))

    return Recipe(changes, settings, **rest)


def _in_values(config: Any, before: nn.ModuleList, offsets: Offsets) -> Recipe:
    """Give each head its own copy of the keys and values that it shared, and add its offset to their bias."""
    text = config.get_text_config()
    n_heads, n_shared = text.num_attention_heads, text.num_key_value_heads
    has_bias = _has_bias(before[0], "self_attn.v_proj")
    settings = {"num_key_value_heads": n_heads} | ({} if has_bias else {"attention_bias": True})

    def unshare(tensor: Float[Tensor, "shared *inputs"]) -> Float[Tensor, "own *inputs"]:
        return tensor.unflatten(0, (n_shared, -1)).repeat_interleave(n_heads // n_shared, 0).flatten(0, 1)

    def steer(offset: Float[Tensor, " own"], bias: Float[Tensor, " width"]) -> Float[Tensor, " own"]:
        return _add(offset, unshare(bias) if has_bias else bias)

    edits: dict[str, Any] = {key: unshare for key, _ in before.named_parameters() if _is_key_or_value(key)}
    edits |= {f"{place.layer}.self_attn.v_proj.bias": partial(steer, offset) for place, offset in offsets.items()}
    zeros = _zeros(before, skeleton(config, settings))
    padding = {key: zeros.pop(key) for key in list(zeros) if "o_proj" in key}
    growth = (
        f"Each head has its own keys and values in this checkpoint, so its cache of them is {n_heads // n_shared} "
        "times the source model's."
    )
    return Recipe(lambda _: Changes(edits, zeros, padding), settings, cautions=(growth,) * (n_heads > n_shared))


def _output_module(block: nn.Module, place: Place, name: str) -> str:
    if place.kind == "head":
        return head_module(block)
    if normalises_mlp(block):
        raise ModelError(
            f"{name} normalises its MLP's output, so no bias adds a fixed offset to its residual stream. "
            "Use the hooks or gguf format."
        )
    return find_module(block, MLP_MODULES) or ""


def _has_bias(block: nn.Module, path: str) -> bool:
    return f"{path}.bias" in dict(block.named_parameters())


def _is_key_or_value(key: str) -> bool:
    return key.split(".")[-2] in ("k_proj", "v_proj")


def _zeros(before: nn.ModuleList, after: nn.ModuleList) -> dict[str, Tensor]:
    """Every bias that the new settings call into being."""
    old = dict(before.named_parameters())
    return {key: torch.zeros(bias.shape) for key, bias in after.named_parameters() if key not in old}


def _add(offset: Float[Tensor, " width"], bias: Float[Tensor, " width"]) -> Float[Tensor, " width"]:
    """In fp32, so that nothing is rounded before the recipient chooses a dtype."""
    return bias.float() + offset

"""A tiny config for any decoder family of transformers: its default one, with every size that it has made small."""

import inspect

import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from tests.support import tiny

# Each setting is given only to a family that has it. Every expert is chosen, so that slopes have no jumps.
_BY_VALUE = {
    1: "n_group topk_group n_groups mamba_n_groups mamba_ngroups n_shared_experts num_shared_experts "
    "moe_num_shared_experts first_k_dense_replace num_dense_layers",
    2: "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k "
    "linear_num_key_heads linear_num_value_heads index_n_heads",
    4: "n_layer n_layers num_layers n_head n_heads num_heads attention_heads rotary_dim qk_rope_head_dim",
    tiny.WINDOW: "sliding_window window_size attention_window_size attention_chunk_size",
    8: "head_dim qk_nope_head_dim mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads n_mamba_heads "
    "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim index_head_dim "
    "hidden_size_per_layer_input",
    12: "v_head_dim",
    16: "kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size mamba_chunk_size chunk_size",
    32: "n_embd d_model word_embed_proj_dim lru_width",
    48: "ffn_dim n_inner ffn_hidden_size intermediate_size_mlp",
    256: "n_positions n_ctx max_seq_len",
    tiny.VOCAB: "vocab_size_per_layer_input",
}
_SMALL = tiny.SIZES | {name: value for value, names in _BY_VALUE.items() for name in names.split()}
_MIXED = ["linear_attention", "full_attention"] * 2
_LATENT = {"num_key_value_heads": 4, "head_dim": None}
_EXPERTS = "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"
_OWN = {
    "granitemoehybrid": {"layer_types": _MIXED, "position_embedding_type": "nope"},
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "laguna": {"num_attention_heads_per_layer": [4, 6] * 2},
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    **dict.fromkeys(["lfm2", "lfm2_moe"], {"layer_types": ["conv", "full_attention"] * 2}),  # noqa: RUF024
    **dict.fromkeys(["olmo_hybrid", "qwen3_next", "qwen3_5_moe_text"], {"layer_types": _MIXED}),  # noqa: RUF024
}
_MADE = {
    "gemma3": tiny.gemma_multimodal,
    "gemma3_text": tiny.gemma_text,
    "gemma4": tiny.gemma4,
    "gemma4_text": tiny.gemma4_moe,
    "qwen3_5": tiny.qwen3_5,
    "qwen3_5_text": tiny.qwen3_5_text,
    "qwen3_5_moe": lambda: tiny.qwen3_5(hf.Qwen3_5MoeConfig, **{name: _SMALL[name] for name in _EXPERTS}),
    "mamba2": hf.Mamba2Config,
}


def tiny_config(family):
    """A model that is no causal language model keeps its default config, since it is refused from that alone."""
    kind = hf.CONFIG_MAPPING[family]
    if family in _MADE:
        return _MADE[family]()
    if family not in CAUSAL:
        return kind()
    if "text_config" in kind.sub_configs:
        return kind(**{name: _shrunk(sub) for name, sub in kind.sub_configs.items() if name == "text_config"})
    return _shrunk(kind)


def _shrunk(kind):
    fields = inspect.signature(kind.__init__).parameters
    options = {name: value for name, value in _SMALL.items() if name in fields}
    if "kv_lora_rank" in fields:
        options = {name: value for name, value in (options | _LATENT).items() if value is not None}
    return kind(**options | _OWN.get(kind.model_type, {}))

"""A `HookedTransformer` (TransformerLens 3.9) from a Hugging Face model.

`HookedTransformer.from_pretrained` takes only the names on its own list, and no folder.
"""

import tempfile
import warnings
from typing import Any

import torch

from isv_lens.core.errors import ModelError, first_line
from isv_lens.models.agreement import agree
from isv_lens.models.identity import note_conversion

_CHECK_TOKENS = 48


def build_hooked_transformer(model: Any, tokenizer: Any, name: str) -> Any:
    """Convert `model`, with no weight processing, and refuse a conversion that changes its logits."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens import loading_from_pretrained as loading

    way_out = "Upgrade to TransformerLens 4.5, whose bridge runs the Hugging Face model itself."
    if any(not weight.is_floating_point() for weight in model.parameters()):
        raise ModelError(f"A HookedTransformer cannot hold quantised weights. {way_out}")
    devices = {weight.device for weight in model.parameters()}
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(),
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=False),
        ):
            warnings.simplefilter("ignore", DeprecationWarning)
            tokenizer.save_pretrained(folder)
            options = _options(model, folder) | {"model_name": name, "dtype": model.dtype, "init_weights": False}
            options |= {"tokenizer_name": folder, "device": str(model.device), "trust_remote_code": False}
            if len(devices) > 1:
                options |= {"device": model.device.type, "n_devices": len(devices)}
            config = HookedTransformerConfig.from_dict(options)
            seeded = torch.Generator().manual_seed(0)
            tokens = torch.randint(len(tokenizer), (1, min(_CHECK_TOKENS, config.n_ctx)), generator=seeded)
            expected = model(tokens.to(model.device)).logits.cpu()
            # Off the device first: the two models would not fit on it together.
            weights = loading.get_pretrained_state_dict(folder, config, model.cpu(), dtype=model.dtype)
            hooked = HookedTransformer(config, move_to_device=False)
            hooked.load_state_dict(hooked.fill_missing_keys(weights), strict=False)
            hooked.move_model_modules_to_device()
            found = hooked.eval()(tokens, attention_mask=torch.ones_like(tokens)).cpu()
    except (ValueError, NotImplementedError, AttributeError, RuntimeError) as error:
        raise ModelError(f"No HookedTransformer can be made of {name}: {first_line(error)} {way_out}") from error
    if not agree(found.float(), expected.float(), model.dtype):
        raise ModelError(f"The HookedTransformer of {name} does not give the model's own logits. {way_out}")
    note_conversion(hooked, model)
    return hooked


def _options(model: Any, folder: str) -> dict[str, Any]:
    from transformer_lens.loading_from_pretrained import convert_hf_model_config

    config = model.config.get_text_config()
    if config.model_type == "gemma3_text":
        options = _gemma_options(config)
    else:
        expected = {"architectures": [type(model).__name__], "n_ctx": getattr(config, "n_positions", None)}
        type(config).from_dict(config.to_dict() | expected).save_pretrained(folder)
        options = convert_hf_model_config(folder)
    if head_dim := getattr(config, "head_dim", None):
        options["d_head"] = head_dim
        if config.model_type == "llama":
            options["rotary_dim"] = head_dim
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        kinds = ["local" if kind == "sliding_attention" else "global" for kind in config.layer_types]
        options |= {"use_local_attn": True, "window_size": config.sliding_window, "attn_types": kinds}
    return options


def _gemma_options(config: Any) -> dict[str, Any]:
    """TransformerLens looks Gemma 3 up by name, so a fine-tune or a folder needs these read from its config."""
    full, sliding = (config.rope_parameters[kind] for kind in ("full_attention", "sliding_attention"))
    return {
        "original_architecture": "Gemma3ForCausalLM",
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_key_value_heads": config.num_key_value_heads,
        "n_ctx": config.max_position_embeddings,
        "d_model": config.hidden_size,
        "d_mlp": config.intermediate_size,
        "d_vocab": config.vocab_size,
        "eps": config.rms_norm_eps,
        "act_fn": config.hidden_activation,
        "attn_scale": config.query_pre_attn_scalar**0.5,
        "normalization_type": "RMS",
        "positional_embedding_type": "rotary",
        "rotary_base": full["rope_theta"],
        "rotary_base_local": sliding["rope_theta"],
        "rotary_scaling_factor": full.get("factor", 1.0),
        **dict.fromkeys(("gated_mlp", "final_rms", "use_normalization_before_and_after", "use_qk_norm"), True),
    }

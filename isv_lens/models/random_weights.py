"""A model of a real model's size with random weights, to try a machine without downloading anything."""

import os
from collections.abc import Iterable
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from isv_lens.core.errors import InputError, ModelError
from isv_lens.models.devices import free_memory
from isv_lens.models.planning import ALIASES, Plan, plan_model, resolve

_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "rope_theta": 5e5}
_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
# The paper's models: their type, those sizes, and what else differs from transformers' defaults.
_BUILT_IN: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    ALIASES["gemma-3-12b"]: (
        "gemma3_text",
        (48, 3840, 15360, 16, 8),
        {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    ALIASES["qwen-2.5-14b"]: ("qwen2", (48, 5120, 13824, 40, 8), {"vocab_size": 152064, "rope_theta": 1e6}),
    ALIASES["olmo-3-7b"]: (
        "olmo3",
        (32, 4096, 11008, 32, 32),
        {"vocab_size": 100278, "max_position_embeddings": 65536, "rope_scaling": _YARN},
    ),
}
_MOST_TOKENS, _END = 32000, "<end>"
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def plan_random(name: str | os.PathLike[str], device: Any, dtype: Any, revision: str | None = None) -> Plan:
    """From the model's config alone. Those of the paper's three are built in, so they need no network or licence."""
    if (source := resolve(name)) not in _BUILT_IN or revision:
        plan = plan_model(source, device, dtype, revision, must_fit=False)
    else:
        kind, sizes, others = _BUILT_IN[source]
        with TemporaryDirectory() as folder:
            config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **others)
            config.save_pretrained(folder)
            plan = replace(plan_model(folder, device, dtype, must_fit=False), source=source)
    if plan.device == "auto" or getattr(plan.config, "quantization_config", None):
        raise InputError(f"{plan}: random weights are made unquantised, on one device. Leave --random-weights out.")
    if plan.needed_bytes > (free := free_memory(plan.device)):
        raise ModelError(f"{plan} does not fit: {free / 1e9:.1f} GB are free, and random weights are not quantised.")
    return plan


def random_model(plan: Plan, texts: Iterable[str]) -> tuple[Any, Any]:
    """A Hugging Face model, and a tokenizer that is trained on `texts`, so that they have about a token a word."""
    tokenizer = _tokenizer(texts, min(_MOST_TOKENS, plan.config.get_text_config().vocab_size))
    device = torch.device(plan.device)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), device:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(plan.config, dtype=plan.dtype, trust_remote_code=False)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.config.name_or_path = f"{plan.source} with random weights"
    return model.eval(), tokenizer


def _tokenizer(texts: Iterable[str], size: int) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    letters: dict[str, Any] = {
        "special_tokens": [_END, "<turn>"],
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
    }
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **letters))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=_END, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )

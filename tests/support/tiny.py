"""Tiny random-weight checkpoints, each with the quirks of the real model's published config."""

import json
from functools import cache
from importlib.resources import files

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIAL = ["<pad>", "<bos>", "<eos>", "<turn>", "<end>"]
PAD, BOS, EOS, TURN, END = range(5)
VOCAB = 512
WINDOW = 6  # shorter than every prompt

_TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
_ANSWER = "{% if add_generation_prompt %}<turn>assistant\nEXTRA{% endif %}"
_SYSTEM = "{% if messages[0].role != 'system' %}<turn>system\nBe of help.<end>\n{% endif %}"
TEMPLATES = {
    "gemma": "{{ bos_token }}" + _TURNS.replace("m.content", "m.content | trim") + _ANSWER.replace("EXTRA", ""),
    # Like some Qwen fine-tunes, it names a BOS that the tokenizer does not have.
    "chatml": "{{ bos_token or '' }}" + _SYSTEM + _TURNS + _ANSWER.replace("EXTRA", ""),
    "thinking": _TURNS
    + _ANSWER.replace("EXTRA", "<think>{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"),
}

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_LOCAL = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}


def gemma_text(**changes):
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    options = SIZES | _LOCAL | {"head_dim": 16, "query_pre_attn_scalar": 12, "rope_parameters": rope}
    return hf.Gemma3TextConfig(**options | changes)


def gemma_multimodal(**changes):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.Gemma3Config(
        text_config=gemma_text(**changes),
        vision_config=hf.SiglipVisionConfig(**vision, image_size=8, patch_size=4),
        mm_tokens_per_image=4,
    )


def olmo():
    yarn = {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 32,
        "attention_factor": 1.2,
    }
    rope = {
        "full_attention": yarn | {"rope_theta": 5e5, "beta_fast": 32.0, "beta_slow": 1.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
    }
    return hf.Olmo3Config(**SIZES | _LOCAL | {"num_key_value_heads": 4, "rope_parameters": rope})


def gpt2():
    return hf.GPT2Config(
        vocab_size=VOCAB, n_embd=32, n_layer=4, n_head=4, n_positions=256, bos_token_id=EOS, eos_token_id=EOS
    )


def gemma4_text(**changes):
    """As E2B and E4B: wide heads in the global layers, an embedding for each layer, and shared keys and values."""
    options = SIZES | _LOCAL | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 30.0}
    options |= {"num_hidden_layers": 6, "layer_types": _LOCAL["layer_types"][:2] * 3, "num_kv_shared_layers": 2}
    options |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB}
    return hf.Gemma4TextConfig(**options | changes)


def gemma4():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 4, "position_embedding_size": 8}
    return hf.Gemma4Config(text_config=gemma4_text(), vision_config=hf.Gemma4VisionConfig(**vision))


def gemma4_moe():
    """As 26B-A4B: experts beside the MLP, and global layers whose keys are also their values."""
    # Every expert is chosen, since a change of choice is a jump that no gradient has.
    experts = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 16}
    plain = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    return gemma4_text(**experts, **plain, attention_k_eq_v=True, num_global_key_value_heads=1)


DELTA_NET = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "num_hidden_layers": 6}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"] * 3}


def qwen3_5_text(kind=None, **changes):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    return (kind or hf.Qwen3_5TextConfig)(**SIZES | DELTA_NET | changes, head_dim=16, rope_parameters=rope)


def qwen3_5(kind=None, **text):
    """Every published one has a vision tower."""
    kind = kind or hf.Qwen3_5Config
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    return kind(text_config=qwen3_5_text(kind.sub_configs["text_config"], **text), vision_config=vision)


def gpt_oss():
    return hf.GptOssConfig(**SIZES | _LOCAL, head_dim=8, num_local_experts=3, num_experts_per_tok=2)


def granite():
    scales = {"embedding_multiplier": 1.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
    return hf.GraniteConfig(**SIZES, **scales, residual_multiplier=0.6)


# For each: its config, its chat template, and its tokenizer's BOS.
ARCHITECTURES = {
    "llama": (lambda: hf.LlamaConfig(**SIZES), "gemma", "<bos>"),
    "gemma3": (gemma_text, "gemma", "<bos>"),
    "gemma3-multimodal": (gemma_multimodal, "gemma", "<bos>"),
    "qwen2": (lambda: hf.Qwen2Config(**SIZES), "chatml", None),
    "qwen3": (lambda: hf.Qwen3Config(**SIZES, head_dim=16), "thinking", None),
    "olmo3": (olmo, "chatml", "<eos>"),
    "gpt2": (gpt2, None, "<eos>"),
    # These need the bridge.
    "gemma4": (gemma4, "gemma", "<bos>"),
    "gemma4-moe": (gemma4_moe, "gemma", "<bos>"),
    "qwen3.5": (qwen3_5, "thinking", None),
    "gpt-oss": (gpt_oss, "chatml", None),
    "granite": (granite, "chatml", None),
}


@cache
def rows():
    lines = files("isv_lens.data").joinpath("optimism.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(row.values()) for row in rows()], trainer)
    return tokenizer.to_str()


def make_tokenizer(template="gemma", bos="<bos>"):
    backend = Tokenizer.from_str(_trained())
    if bos == "<bos>":
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token="<eos>",
        unk_token="<eos>",
        pad_token="<pad>" if template else None,
        chat_template=TEMPLATES.get(template),
    )


def random_model(config, seed=0):
    """Weights large enough that every part, norms and biases included, changes the output."""
    torch.manual_seed(seed)
    drops_tower = config.model_type in ("qwen3_5", "qwen3_5_moe")
    model = (hf.AutoModelForImageTextToText if drops_tower else hf.AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.12 if weight.ndim > 1 else 0.1))
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):  # Gemma 4 scales the stream after each layer
                buffer.uniform_(0.6, 1.0)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # or a recurrent layer would forget a token at once
                weight.uniform_(-4, -1)
    return model.eval()


def save(model, folder, template="gemma", bos="<bos>"):
    # As Qwen 2.5 stores them: several end tokens, and sampling settings that greedy decoding must ignore.
    model.generation_config = hf.GenerationConfig(
        eos_token_id=[EOS, END], pad_token_id=PAD, do_sample=True, temperature=0.7, repetition_penalty=1.5
    )
    model.save_pretrained(folder)
    make_tokenizer(template, bos).save_pretrained(folder)
    return folder


def save_architecture(name, folder, seed=0):
    config, template, bos = ARCHITECTURES[name]
    return save(random_model(config(), seed), folder, template, bos)

"""Reading a model's identity: all that changes its output, and nothing that cannot."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import tokenizers
import torch
import transformers
from torch import nn

from isv_lens.core.provenance import Identity, digest
from isv_lens.models.bridge import is_bridge
from isv_lens.models.checksums import Checksums, buffers_of, checksum, of_weights
from isv_lens.models.template import template_state
from isv_lens.models.user_hooks import hooked_modules

# Settings that cannot change a text's logits. Any other setting counts, since a new architecture may read it.
_INERT = re.compile(
    r"""_.* | (.*_)?(name|path|version|dtype) | (original_)?architectures? | auto_map | custom_pipelines | unsloth.*
    | transformers\.js_config | quantization_config | task_specific_params | id2label | label2id | problem_type
    | summary_.* | use_cache | cache_implementation | .*attn_implementation | return_dict.* | chunk_size_feed_forward
    | pretraining_tp | ignore_keys_at_rope_validation
    | output_(attentions|hidden_states|scores|router_logits) | .*_token_id | padding_side | tie_word_embeddings
    | .*(dropout|pdrop|layerdrop).* | init(ializer)?_.* | gradient_checkpointing | .*loss_(coef|type)
    | do_sample | temperature | top_[kp] | repetition_penalty | num_beams | (max|min)_(length|new_tokens)
    # Of a HookedTransformer:
    | device | n_devices | n_params | seed | default_prepend_bos | tokenizer_prepends_bos | trust_remote_code
    | use_(attn_result|attn_in|split_qkv_input|hook_.*) | ungroup_grouped_query_attention | (from_)?checkpoint.*""",
    re.VERBOSE,
)
# Text on which ways of normalising and splitting differ: case, spaces, digits, contractions, accents and scripts.
_PROBE = "A Cat's  HAT\t...\r\n\n 1234567.89 e\u0301 \xe9 \ufb01 \uff21 \u4e2d\u6587 \u0434\u0430 \U0001f642 x_y(z) "


class _Reading(NamedTuple):
    weights: Checksums
    config: dict[str, str]
    buffers: dict[str, str]


_weights: WeakKeyDictionary[nn.Module, tuple[str, Checksums]] = WeakKeyDictionary()
_vocabularies: WeakKeyDictionary[Any, tuple[list[Any], str]] = WeakKeyDictionary()
_conversions: WeakKeyDictionary[nn.Module, tuple[_Reading, _Reading]] = WeakKeyDictionary()


def weights_of(model: nn.Module, state: str) -> Checksums:
    """Summed again only when `state`, from `quick_state`, has changed."""
    if model not in _weights or _weights[model][0] != state:
        _weights[model] = state, of_weights(model)
    weights = _weights[model][1]
    converted, original = _conversions.get(model, (None, None))
    return original.weights if converted and original and weights == converted.weights else weights


def fingerprint(weights: Checksums, tokenizer: Any) -> str:
    """What format 1 knew a model by. Its value must never change."""
    return hashlib.sha256(f"{weights.unordered} {getattr(tokenizer, 'chat_template', None)}".encode()).hexdigest()[:32]


def end_tokens(tokenizer: Any, declared: int | Iterable[int] | None) -> frozenset[int]:
    """The tokenizer's end token, and those that a generation config declares."""
    ends = [getattr(tokenizer, "eos_token_id", None), *(declared if isinstance(declared, Iterable) else [declared])]
    return frozenset(end for end in ends if end is not None)


def identify(model: Any, tokenizer: Any, weights: Checksums, ends: Iterable[int]) -> Identity:
    config, buffers = settings_of(model), _buffers(model)
    if model in _conversions:
        converted, original = _conversions[model]
        config = original.config | dict(config.items() - converted.config.items())
        buffers = original.buffers if buffers == converted.buffers else buffers
    return Identity(
        weights=weights.placed,
        config=config,
        tokenizer="" if tokenizer is None else _tokenizer(tokenizer),
        template=digest(template_state(tokenizer)),
        end_tokens=tuple(sorted(ends)),
        hooks=hooked_modules(model),
        libraries=f"transformers {transformers.__version__}, tokenizers {tokenizers.__version__}",
        internals=buffers | {"the tokenizer's rules": _rules(tokenizer)},
    )


def note_conversion(hooked: nn.Module, original: nn.Module) -> None:
    """Until it is edited, a HookedTransformer has the identity of the model that it was made from."""
    before, after = (_Reading(of_weights(model), settings_of(model), _buffers(model)) for model in (original, hooked))
    _conversions[hooked] = after, before


def settings_of(model: Any) -> dict[str, str]:
    """Digests, because a value may be long or hold a path."""
    model = model.original_model if is_bridge(model) else model
    config = model.config.get_text_config() if isinstance(model, transformers.PreTrainedModel) else model.cfg
    return dict(_flattened(_effective(config)))


def _effective(config: Any) -> dict[str, Any]:
    """A config inside it is opened too, since its text holds its class and the version of transformers."""
    return {
        name: _effective(value) if isinstance(value, transformers.PreTrainedConfig) else value
        for name, value in vars(config).items()
        if not _INERT.fullmatch(name)
    }


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:  # JSON may spell one number 10000 or 10000.0
            spelt = float(value) if isinstance(value, int) else json.loads(json.dumps(value, default=_as_json))
            yield f"{prefix}{name}", digest(spelt)[:8]


def _as_json(value: Any) -> Any:
    """A set's order changes from one process to the next."""
    return sorted(map(str, value)) if isinstance(value, Set) else str(value)


def _buffers(model: nn.Module) -> dict[str, str]:
    """Nothing in fp16: a buffer is computed in fp32, and its rounding to bf16 cannot be told from that to fp16."""
    buffers = buffers_of(model)
    if any(buffer.dtype == torch.float16 for buffer in buffers):
        return {}
    return {"the buffers": digest([checksum(buffer) for buffer in buffers])}


def same_tokenizer(tokenizer: Any, other: Any) -> bool:
    return all(read(tokenizer) == read(other) for read in (template_state, _rules, _tokenizer))


def _tokenizer(tokenizer: Any) -> str:
    """By its tokens and by what it does, since the way that it is stored changes between versions."""
    added = sorted((i, token.content, token.special) for i, token in tokenizer.added_tokens_decoder.items())
    probe = tokenizer.encode(_PROBE, add_special_tokens=False, verbose=False)
    size = tokenizer.vocab_size
    sample = [size, probe, tokenizer.convert_ids_to_tokens(list(range(0, size, size // 512 + 1)))]
    if tokenizer not in _vocabularies or _vocabularies[tokenizer][0] != sample:
        _vocabularies[tokenizer] = sample, _vocabulary(tokenizer)
    return digest([_vocabularies[tokenizer][1], added, probe])


def _vocabulary(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return digest(tokenizer.get_vocab())
    model = json.loads(tokenizer.backend_tokenizer.model.__getstate__())
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model.get("merges", ())]
    return digest([model["vocab"], merges])


def _rules(tokenizer: Any) -> str:
    """Not the post-processor, which TransformerLens edits and no text here goes through."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    steps = [getattr(backend, name, None) for name in ("normalizer", "pre_tokenizer", "decoder")]
    added = getattr(tokenizer, "added_tokens_decoder", {})
    spacing = [(i, token.lstrip, token.rstrip, token.single_word) for i, token in sorted(added.items())]
    return digest([[None if step is None else str(step.__getstate__()) for step in steps], spacing])

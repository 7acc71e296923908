"""`load_model`: from a name, a folder or a Hugging Face model to a TransformerLens model."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from safetensors import SafetensorError

from isv_lens.core.errors import InputError, ModelError, first_line, require_extra
from isv_lens.models.bridge import bridge_is_sound, build_bridge, check_decoder, is_a, share_weights
from isv_lens.models.devices import free_memory
from isv_lens.models.hooked import build_hooked_transformer
from isv_lens.models.identity import end_tokens
from isv_lens.models.locations import absolute
from isv_lens.models.planning import TEXT_ONLY, Plan, Quantize, hub_errors, plan_model
from isv_lens.models.quantized import check_quantized, prepare_quantized, same_rounding_everywhere
from isv_lens.models.user_hooks import check_unhooked

# Multimodal Gemma keeps its language model under one of these names, by the age of the checkpoint.
_GEMMA_TEXT_KEYS = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
# The parts for other modalities and heads, and the buffers that old checkpoints stored.
_UNUSED = re.compile(
    r"vision|visual|audio|multi_modal|mtp\.|v_head|inv_freq|masked_bias|causal_mask|(attn|attention)\.bias$"
)


@dataclass(frozen=True)
class Origin:
    """What `load_model` knew of a model, and TransformerLens does not keep."""

    name: str | None = None
    revision: str | None = None
    adapter: str | None = None
    quantize: str | None = None
    end_tokens: tuple[int, ...] = ()


_origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()


def origin_of(model: Any) -> Origin:
    return _origins.get(model, Origin())


def is_hugging_face(model: object) -> bool:
    return isinstance(model, transformers.PreTrainedModel) or is_a(model, "PeftModel")


def load_model(
    model: Any,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    quantize: Quantize | None = None,
    tokenizer: Any = None,
) -> Any:
    """A `TransformerBridge` on TransformerLens 4.5 and later, a `HookedTransformer` on 3.9.

    Args:
        model: an alias such as `gemma-3-12b`, a hub id, a folder, or a Hugging Face or PEFT model in
            memory. A model in memory is left unchanged.
        device: by default a GPU if there is one. `"auto"` spreads the model over all GPUs.
        dtype: by default bf16 on a GPU or above 3B parameters, and otherwise fp32.
        revision: a branch, tag or commit on the hub.
        adapter: a PEFT adapter's folder or hub id, merged into the weights.
        quantize: `"8bit"` or `"4bit"`, through bitsandbytes.
        tokenizer: by default the one stored with the model.
    """
    if isinstance(model, str | os.PathLike):
        return load_planned(plan_model(model, device, dtype, revision, quantize), adapter, tokenizer)
    if not is_hugging_face(model):
        raise InputError(f"load_model takes a name, a folder or a Hugging Face model; got {type(model).__name__}.")
    if any(option is not None for option in (device, dtype, revision, adapter, quantize)):
        raise InputError("A model in memory is taken as it is: only tokenizer= can be given with it.")
    name = model.config.name_or_path
    check_decoder(model.config, name or type(model).__name__)
    if not name and tokenizer is None:
        raise InputError("This model does not say where its tokenizer is: call load_model(model, tokenizer=...).")
    tokenizer = tokenizer or load_tokenizer(name, None)
    check_quantized(model)
    check_unhooked(model)
    own = share_weights(model)
    if is_a(own, "PeftModel"):
        for layer in own.modules():
            if "base_layer" in layer._modules:  # the merge writes into these, so they must not be the user's
                for weight in layer.base_layer.parameters():
                    weight.data = weight.data.clone() if weight.is_floating_point() else weight.data
        own = _merge(own)
    return _wrap(own, tokenizer, name or type(model).__name__)


def check_adapter(plan: Plan, adapter: str) -> None:
    """What can be refused before the slow part."""
    if plan.quantize:
        raise InputError(
            "An adapter cannot be merged into quantised weights without losing most of it. "
            "Save the merged model, then quantise that."
        )
    peft = require_extra("peft", "adapters")
    with hub_errors(adapter):
        peft.PeftConfig.from_pretrained(adapter)


def load_planned(plan: Plan, adapter: str | os.PathLike[str] | None = None, tokenizer: Any = None) -> Any:
    if adapter is not None:
        adapter = absolute(os.fspath(adapter))
        check_adapter(plan, adapter)
    tokenizer = tokenizer or load_tokenizer(plan.source, plan.revision)
    model = _load_weights(plan)
    if adapter is not None:
        model = _merge(_attach(model, adapter))
    return _wrap(model, tokenizer, plan.source, revision=plan.revision, adapter=adapter, quantize=plan.quantize)


def _wrap(model: Any, tokenizer: Any, name: str, **origin: Any) -> Any:
    if model.get_output_embeddings() is None:
        raise ModelError(f"{name} has no language-model head; load it with AutoModelForCausalLM.")
    ends = tuple(end_tokens(None, model.generation_config.eos_token_id))
    build = build_bridge if bridge_is_sound() else build_hooked_transformer
    # A copy without a path: TransformerLens edits the tokenizer, and would reload it from that path.
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    wrapped = build(model.eval(), tokenizer, name)
    _origins[wrapped] = Origin(absolute(name), end_tokens=ends, **origin)
    return wrapped


def load_tokenizer(source: str, revision: str | None) -> Any:
    with hub_errors(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    # Without tokenizer files, transformers makes up a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ModelError(f"{source} holds no tokenizer. Save one there, or call load_model(..., tokenizer=...).")
    return tokenizer


def _load_weights(plan: Plan) -> Any:
    options: dict[str, Any] = {"device_map": plan.device}
    if plan.device == "auto":  # no CPU among them, so nothing is offloaded
        options["max_memory"] = {i: int(free_memory(f"cuda:{i}")) for i in range(torch.cuda.device_count())}
    if plan.config.model_type.removesuffix("_text") in TEXT_ONLY:
        options["key_mapping"] = _GEMMA_TEXT_KEYS
    if plan.quantize:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=plan.quantize == "8bit",
            load_in_4bit=plan.quantize == "4bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=plan.dtype,
        )
    rounding = same_rounding_everywhere() if plan.quantize else nullcontext()
    try:
        with rounding, hub_errors(plan.source), no_load_report():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                plan.source,
                revision=plan.revision,
                config=plan.config,
                dtype=plan.dtype,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
    except (RuntimeError, SafetensorError) as error:
        raise ModelError(f"Cannot load the weights of {plan.source}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ModelError(f"{plan.source} lacks {len(missing)} of its weights, such as {missing[0]}.")
    # Such as a bias that was baked into a model whose config cannot declare one.
    if unused := sorted(key for key in report["unexpected_keys"] if not _UNUSED.search(key)):
        raise ModelError(
            f"{plan.source} holds {len(unused)} weights that its config has no place for, such as {unused[0]}."
        )
    prepare_quantized(model)
    return model


def _attach(model: Any, adapter: str) -> Any:
    peft = require_extra("peft", "adapters")
    try:
        with hub_errors(adapter):
            config = peft.PeftConfig.from_pretrained(adapter)
            tuned = peft.get_peft_model(model, config)
            report = tuned.load_adapter(adapter, "default", key_mapping=_GEMMA_TEXT_KEYS)
    except RuntimeError as error:
        raise ModelError(f"The adapter {adapter} does not fit this model: {first_line(error)}") from error
    # PEFT only warns, and the result would be the base model under the adapter's name.
    if stray := [*report.missing_keys, *(key for key in report.unexpected_keys if "vision" not in key)]:
        raise ModelError(f"The adapter {adapter} does not fit this model: no match for {stray[0]}.")
    return tuned


def _merge(model: Any) -> Any:
    if any(not weight.is_floating_point() for weight in model.parameters()):
        raise ModelError("An adapter cannot be merged into quantised weights. Load its base unquantised.")
    if model.active_peft_config.is_prompt_learning:
        raise ModelError("This adapter adds tokens to the prompt, so it cannot be merged into the weights.")
    return model.merge_and_unload(safe_merge=True)


@contextmanager
def no_load_report() -> Iterator[None]:
    """The report lists each weight of a skipped vision tower. What matters in it, we check ourselves."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)

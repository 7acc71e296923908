"""Steers a Hugging Face model with the vectors that lie beside this file. Needs only torch and safetensors.

    import steering

    ids = steering.prompt(tokenizer, "Will it rain?").to(model.device)
    with steering.apply(model):
        answer = model.generate(ids, max_new_tokens=64)

Written by isv-lens, under the MIT licence. README.md says what the vectors do.
"""

import json
import runpy
from contextlib import ExitStack, suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from safetensors.torch import load_file

HERE = Path(__file__).resolve().parent
_KEPT = f"decisions of {HERE}"  # on a KV cache, so that they follow it into later passes and into copies
_steered: WeakSet[Any] = WeakSet()
# A chat template that asks for the time gets the day that it got when the vectors were fitted.
_DAY = {code: date(2024, 7, 26).strftime(f"%{code}") for code in "aAbBcdeFHIjmMpSTuUwWxXyYzZ"} | {"-d": "26", "-m": "7"}
_FILTERS = "".join(f"|replace('%{code}', '{value}')" for code, value in _DAY.items())
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}\n"


def apply(model: Any, scale: float = 1.0, prompt_mask: torch.Tensor | None = None) -> ExitStack:
    """Steer `model` from now until the end of the `with` block, or until `.close()` on the result.

    `prompt_mask` is the prompts' attention mask. Only steering that skips some positions or prompts needs it.
    """
    settings = _settings()
    if shape_of(model) != settings["shape"]:
        raise ValueError(f"These vectors are for a model with {settings['shape']}; this one has {shape_of(model)}.")
    if model in _steered:
        raise ValueError("These vectors are on this model already. Close the first apply() before the next.")
    if prompt_mask is None and any(entry["positions"] != "all" or "when" in entry for entry in settings["edits"]):
        raise ValueError("This steering depends on where the prompt ends: pass prompt_mask=inputs.attention_mask.")
    if scale != 1 and any(entry["action"] == "ablate" for entry in settings["edits"]):
        raise ValueError("This steering ablates or clamps, so it cannot be scaled.")
    vectors, blocks = load_file(HERE / "steering.safetensors"), blocks_of(model)
    curves = runpy.run_path(str(HERE / "curves.py")) if any("arrays" in entry for entry in settings["edits"]) else {}
    cached = [0]  # how many tokens came before this pass
    conditions, met, deciding = settings["conditions"], dict[int, torch.Tensor](), [False]

    def begin_pass(decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        caches = _caches(*args, *kwargs.values())
        cached[0] = int(caches[0].get_seq_length()) if caches else 0
        ids = kwargs.get("position_ids")
        if ids is not None and ids.max() >= cached[0] + ids.shape[-1]:
            raise ValueError("This pass continues a text, but has no cache that tells how much of it came before.")
        met.clear()
        if cached[0]:
            met.update(getattr(caches[0], _KEPT, {}))
        elif conditions:  # new prompts: read them unsteered, as far as the conditions need
            deciding[0] = True
            try:
                with torch.no_grad(), suppress(_Decided):
                    decoder.forward(*map(_uncached, args), **{name: _uncached(v) for name, v in kwargs.items()})
            finally:
                deciding[0] = False

    def end_pass(decoder: Any, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        for cache in _caches(*args, *kwargs.values(), *(out.values() if isinstance(out, dict) else out)):
            setattr(cache, _KEPT, dict(met))

    def decide(i: int, x: torch.Tensor) -> torch.Tensor:
        if deciding[0] and prompt_mask is not None:
            last = x[_selected("last", prompt_mask.to(x.device), 0, x)].float()
            met[i] = (last * vectors[f"condition.{i}"].to(x.device)).sum(-1) > conditions[i]["threshold"]
            if len(met) == len(conditions):
                raise _Decided
        return x

    def curved(entry: dict[str, Any], vector: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """The change that a function of curves.py makes to one head."""
        own = slice(entry["head"] * len(vector), (entry["head"] + 1) * len(vector))
        fields = entry["settings"] | {field: vectors[key].to(x.device) for field, key in entry["arrays"].items()}
        z, change = entry["unit"] * x[..., own].float(), torch.zeros_like(x, dtype=torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            change[..., own] = curves[entry["action"]](z, vector, scale * entry["strength"], **fields) - z
        return change / entry["unit"]

    def edit(entry: dict[str, Any], x: torch.Tensor) -> torch.Tensor:
        if deciding[0]:
            return x
        rows = vectors[entry["name"]].to(x.device)  # [head, width]
        if entry["action"] == "add":
            change = (scale * rows).flatten().to(x.dtype)
        elif "arrays" in entry:
            change = curved(entry, rows, x)
        else:  # project each head's row, of length one or zero, out of that head
            change = -((x.unflatten(-1, rows.shape).float() * rows).sum(-1, keepdim=True) * rows).flatten(-2)
        if entry["positions"] != "all" and prompt_mask is not None:
            change = change * _selected(entry["positions"], prompt_mask.to(x.device), cached[0], x)[..., None]
        for i in entry.get("when", ()):
            if len(met.get(i, ())) != len(x):
                raise ValueError("This steering has a condition, and did not see the prompts of this pass.")
            change = change * met[i].to(x.device)[:, None, None]
        return (x + change).to(x.dtype)

    with ExitStack() as stack:
        if prompt_mask is not None:
            stack.enter_context(_decoder(model).register_forward_pre_hook(begin_pass, with_kwargs=True))
        if conditions:
            stack.enter_context(_decoder(model).register_forward_hook(end_pass, with_kwargs=True))
        for i, condition in enumerate(conditions):
            stack.enter_context(hook(blocks[condition["layer"]], "output", partial(decide, i)))
        for entry in settings["edits"]:  # hooks on one module run in this order
            module = blocks[entry["layer"]].get_submodule(entry["module"])
            stack.enter_context(hook(module, entry["at"], partial(edit, entry)))
        _steered.add(model)
        stack.callback(_steered.discard, model)
        return stack.pop_all()


def prompt(tokenizer: Any, question: str) -> torch.Tensor:
    """The ids [1, position] of a question, written as the questions were when the vectors were fitted."""
    return encode(tokenizer, question, _settings()["template_args"])


def encode(tokenizer: Any, question: str, template_args: dict[str, Any]) -> torch.Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        template = _CLOCK + tokenizer.get_chat_template(tools=template_args.get("tools"))
        text = tokenizer.apply_chat_template(
            chat, chat_template=template, tokenize=False, add_generation_prompt=True, **template_args
        )
    else:
        text = f"{tokenizer.bos_token or tokenizer.eos_token or ''}User: {question}\nAssistant:"
    return torch.tensor([tokenizer.encode(text, add_special_tokens=False)])


def shape_of(model: Any) -> dict[str, Any]:
    config = model.config.get_text_config()
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    heads, width = layers[0].num_attention_heads, layers[0].hidden_size
    d_head = [getattr(layer, "head_dim", None) or width // heads for layer in layers]
    return {"layers": config.num_hidden_layers, "heads": heads, "d_head": d_head, "d_model": width}


def blocks_of(model: Any) -> torch.nn.ModuleList:
    """The language model's blocks, and never those of a vision tower."""
    for module in _decoder(model).modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == shape_of(model)["layers"]:
            return module
    raise ValueError(f"Cannot find the blocks of {type(model).__name__}.")


def hook(module: torch.nn.Module, at: str, edit: Any) -> Any:
    """Pass a module's first "input" or "output" through `edit`."""
    if at == "input":
        return module.register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:]))
    return module.register_forward_hook(
        lambda _, args, out: edit(out) if isinstance(out, torch.Tensor) else (edit(out[0]), *out[1:])
    )


class _Decided(Exception):
    """Ends a pass that only reads the prompts."""


def _caches(*values: Any) -> list[Any]:
    """By what they do, since the argument's name differs between versions of transformers."""
    return [value for value in values if hasattr(value, "get_seq_length")]


def _uncached(value: Any) -> Any:
    return None if _caches(value) else value


def _decoder(model: Any) -> torch.nn.Module:
    """ModernBERT gives that name to its unembedding."""
    return model.base_model if model.get_decoder() is model.get_output_embeddings() else model.get_decoder()


def _selected(positions: str, mask: torch.Tensor, start: int, x: torch.Tensor) -> torch.Tensor:
    """Which tokens of `x` [batch, position, width] are steered, in a pass that begins at position `start`."""
    if mask.ndim != 2 or len(x) % len(mask):
        raise ValueError(f"prompt_mask has the shape {tuple(mask.shape)}, but this pass has {len(x)} rows.")
    real = (mask != 0).repeat_interleave(len(x) // len(mask), 0)  # beams, or several samples of each prompt
    length, here = real.shape[1], torch.arange(start, start + x.shape[1], device=x.device)
    if positions == "generated":
        return (here >= length)[None]
    if positions == "last":
        return here == (real * torch.arange(length, device=x.device)).argmax(1, keepdim=True)
    return real[:, here.clamp(max=length - 1)] & (here < length)


def _settings() -> dict[str, Any]:
    return json.loads((HERE / "steering.json").read_text(encoding="utf-8"))

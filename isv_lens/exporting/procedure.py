"""`export`: write a draft, load it as its recipient would, compare, and only then put it in place."""

import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError

from isv_lens.core.errors import InputError, StorageError, check_option, first_line
from isv_lens.core.storage import PathLike
from isv_lens.data import Concept
from isv_lens.engine import no_autocast
from isv_lens.exporting import steering
from isv_lens.exporting.card import write_card
from isv_lens.exporting.checking import QUESTION, Check, Trial
from isv_lens.exporting.effect import check_concept, measure_effect, own_concept, recorded_effect
from isv_lens.exporting.gguf_format import apply_gguf, check_gguf, write_gguf
from isv_lens.exporting.hooks_format import read_hooks, write_hooks
from isv_lens.exporting.offsets import Offsets, check_everywhere, offsets_of
from isv_lens.exporting.source import plain_config, plain_model, plain_tokenizer
from isv_lens.exporting.weights_format import plan_layout, read_weights, write_weights
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import TemplateArgs
from isv_lens.models.loading import load_tokenizer
from isv_lens.models.planning import Plan
from isv_lens.scoring.effect import Effect

Format = Literal["hooks", "weights", "gguf"]

# What servers do with a bias that transformers loads. docs/export.md gives the evidence.
_SERVER_CAUTIONS = {
    "llama": [],
    "gpt2": [],
    "gemma3_text": ["llama.cpp cannot load a conversion of this checkpoint: its Gemma 3 has no output bias."],
    "olmo3": ["llama.cpp cannot load a conversion of this checkpoint: its Olmo has no output bias."],
    "qwen3": [
        "vLLM's own Qwen 3 drops the bias without a word, and serves the model unsteered. "
        "Start it with --model-impl transformers.",
        "llama.cpp cannot load a conversion of this checkpoint: its Qwen 3 has no output bias.",
    ],
}
_UNKNOWN_SERVERS = "Only transformers is known to load these biases. Compare another server's output with it."


@dataclass(frozen=True)
class Export:
    """What `export` wrote. It serves as the folder's path."""

    path: Path
    format: Format
    effect: Effect
    check: Check
    cautions: tuple[str, ...]  # these are on the card too

    def __fspath__(self) -> str:
        return str(self.path)


@no_autocast()
def export(
    model: Model,
    bundle: Bundle,
    out: PathLike,
    format: Format = "hooks",
    *,
    concept: Concept | None = None,
    template_args: TemplateArgs | None = None,
    transfer: bool = False,
    batch_tokens: int | None = None,
) -> Export:
    """Write a bundle for someone who does not have isv-lens, after checking that it reloads as the steered model.

    Args:
        out: a folder that does not exist yet.
        format: `"hooks"`, a script for any Hugging Face model; `"weights"`, a checkpoint with the steering baked
            in; or `"gguf"`, a llama.cpp control vector. A bundle that the format cannot carry exactly is refused.
        concept: measure the card's effect on its test rows. By default the card has what the ITI search measured,
            or else what is measured now on the bundle's named concept, or else only the drift.
        template_args: any to change from those that the bundle's vectors were fitted with.
        transfer: accept vectors from another model.
    """
    offsets = check_export(bundle, out, format, concept)
    lm, path = ModelAdapter.of(model), Path(out).expanduser()
    bundle.check_model(lm, transfer)
    if lm.has_hooks():
        raise InputError("The model has hooks attached, which no export would carry. Remove them first.")
    fitted_with = bundle.provenance.template_args
    arguments = fitted_with | dict(template_args or {})
    effect = recorded_effect(bundle, lm) if concept is None and arguments == fitted_with else None
    bundle = _with_template_args(bundle, arguments)
    trial = Trial.of(lm, bundle)
    with _draft_of(path) as draft:
        check, cautions = _WRITERS[format](draft, offsets, lm, bundle, trial)
        if not check.conclusive:
            cautions.append(
                f"This steering is so weak that rounding in {check.dtype} hides it, and the check could not tell "
                "the export from the unsteered model."
            )
        if concept is not None and concept.digest != bundle.provenance.data_hash:
            cautions.append(
                "The effect was measured on other splits than the vectors were fitted on, so nothing shows that "
                "its test rows were held out."
            )
        effect = effect or measure_effect(lm, bundle, concept or own_concept(bundle.provenance), batch_tokens)
        card = write_card(format, lm.info, bundle, effect, check, cautions)
        (draft / "README.md").write_text(card, encoding="utf-8")
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    return Export(path, format, effect, check, tuple(cautions))


def check_export(
    bundle: Bundle, out: PathLike, format: Format, concept: Concept | None = None, plan: Plan | None = None
) -> Offsets:
    """Make every refusal that needs no weights. `plan` is that of a model that is yet to be loaded."""
    check_option("format", format, Format)
    offsets = offsets_of(bundle)
    if format == "gguf":
        check_gguf(offsets)
    if format == "weights":
        check_everywhere(offsets, "A bias")
        if plan is not None:
            plan_layout(plan.config, plan.quantize, offsets)
    if concept is not None:
        check_concept(concept)
    _check_free(Path(out).expanduser())
    return offsets


def _hooks(draft: Path, offsets: Offsets, lm: ModelAdapter, bundle: Bundle, trial: Trial) -> tuple[Check, list[str]]:
    plain = plain_model(lm)
    write_hooks(draft, offsets, plain, bundle.provenance.template_args)
    script = read_hooks(draft)
    trial.check_prompt(script["prompt"](plain_tokenizer(lm), QUESTION))
    return trial.check(plain, lambda: script["apply"](plain, prompt_mask=trial.prompt_mask)), []


def _weights(draft: Path, offsets: Offsets, lm: ModelAdapter, bundle: Bundle, trial: Trial) -> tuple[Check, list[str]]:
    config = plain_config(lm)
    layout = plan_layout(config, lm.info.quantize, offsets)
    copied = write_weights(draft, offsets, layout, lm)
    trial.check_prompt(steering.encode(load_tokenizer(str(draft), None), QUESTION, bundle.provenance.template_args))
    reloaded = read_weights(draft, lm.dtype)
    cautions = list(_SERVER_CAUTIONS.get(config.get_text_config().model_type, [_UNKNOWN_SERVERS]))
    if not copied and reloaded.config.model_type == "gemma3_text":
        cautions.append("The weights were saved from memory, so the checkpoint has no vision tower.")
    return trial.check(reloaded), cautions


def _gguf(draft: Path, offsets: Offsets, lm: ModelAdapter, bundle: Bundle, trial: Trial) -> tuple[Check, list[str]]:
    plain = plain_model(lm)
    write_gguf(draft, offsets, plain.config.get_text_config().model_type, f"{bundle!r} for {lm.info}")
    return trial.check(plain, lambda: apply_gguf(draft, plain)), []


_WRITERS = {"hooks": _hooks, "weights": _weights, "gguf": _gguf}


def _with_template_args(bundle: Bundle, arguments: dict[str, Any]) -> Bundle:
    parts = [part for part in bundle.parts if isinstance(part, Steer)]
    update = {"template_args": arguments}
    return Bundle([replace(part, provenance=part.provenance.model_copy(update=update)) for part in parts])


def _check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise StorageError(f"{path} exists, and an export overwrites nothing. Choose another folder.")


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A hidden folder that becomes `path` if the block succeeds. Missing parents are made only then."""
    parent = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    draft = parent / f".export.{uuid.uuid4().hex}.draft"
    try:
        draft.mkdir()
        yield draft
        _check_free(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(path)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)

"""`export`: write a draft, load it as its recipient would, compare, and only then put it in place."""

import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError

from isv_lens.core.errors import InputError, ModelError, StorageError, check_option, first_line
from isv_lens.core.interventions import conditions_of
from isv_lens.core.storage import PathLike
from isv_lens.data import Concept
from isv_lens.engine import full_precision
from isv_lens.engine.runner import conditions_met
from isv_lens.exporting import steering
from isv_lens.exporting.ablation import Direction, ablated_direction, check_whole_model, remaining_hooks
from isv_lens.exporting.card import write_card
from isv_lens.exporting.checking import QUESTION, Check, Trial
from isv_lens.exporting.effect import check_concept, measure_effect, own_concept, recorded_effect
from isv_lens.exporting.gguf_format import apply_gguf, gguf_offsets, write_gguf
from isv_lens.exporting.hooks_format import read_hooks, write_hooks
from isv_lens.exporting.offsets import Edit, Offsets, check_format, edits_of, fixed_offsets
from isv_lens.exporting.recipe import Recipe
from isv_lens.exporting.source import plain_config, plain_model, plain_tokenizer
from isv_lens.exporting.weights_format import plan_weights, read_weights, write_weights
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import TemplateArgs
from isv_lens.models.identity import same_tokenizer
from isv_lens.models.loading import load_tokenizer
from isv_lens.models.planning import Plan
from isv_lens.scoring.effect import Effect

Format = Literal["hooks", "weights", "gguf"]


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


@full_precision()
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
    whole_model: bool = False,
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
        whole_model: for `"weights"` and a bundle of `ablate(..., every_layer=True)`, project its direction out of
            every matrix that writes to the residual stream. That is more than the bundle does.
    """
    content: Any = check_export(bundle, out, format, concept, whole_model=whole_model)
    lm, path = ModelAdapter.of(model), Path(out).expanduser()
    bundle.check_model(lm, transfer)
    if lm.has_hooks():
        raise InputError("The model has hooks attached, which no export would carry. Remove them first.")
    fitted_with = bundle.provenance.template_args
    arguments = fitted_with | dict(template_args or {})
    effect = recorded_effect(bundle, lm) if concept is None and arguments == fitted_with and not whole_model else None
    bundle = _with_template_args(bundle, arguments)
    further = remaining_hooks(content, lm.shape.n_layers) if whole_model else []
    if format == "weights":  # it refuses an architecture before any hook is asked of it
        content = plan_weights(plain_config(lm), lm.info.quantize, lm.dtype, content)
    trial = Trial.of(lm, bundle, further)
    with _draft_of(path) as draft:
        check, cautions = _WRITERS[format](draft, content, lm, bundle, trial)
        if conditions_of(bundle.interventions):  # parts that exclude each other may cancel once all are let through
            check = max(check, _check_as_if_met(lm, bundle, trial), key=lambda each: each.effect)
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
        effect = effect or measure_effect(lm, bundle, concept or own_concept(bundle.provenance), batch_tokens, further)
        card = write_card(format, lm.info, bundle, effect, check, cautions, whole_model)
        (draft / "README.md").write_text(card, encoding="utf-8")
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    return Export(path, format, effect, check, tuple(cautions))


def check_export(
    bundle: Bundle,
    out: PathLike,
    format: Format,
    concept: Concept | None = None,
    plan: Plan | None = None,
    whole_model: bool = False,
) -> list[Edit] | Offsets | Direction:
    """Make every refusal that needs no weights, and give what the format is to hold.

    `plan` is that of a model that is yet to be loaded.
    """
    check_option("format", format, Format)
    edits = edits_of(bundle)
    check_format(bundle, format)
    direction = ablated_direction(edits, bundle.only_steering("be exported")[0].shape.n_layers)
    check_whole_model(direction, format, whole_model)
    content: list[Edit] | Offsets | Direction = edits
    if format == "gguf":
        content = gguf_offsets(edits)
    if format == "weights":
        content = fixed_offsets(edits, "A bias") if direction is None else direction
        if plan is not None:
            plan_weights(plan.config, plan.quantize, plan.dtype, content)
    if concept is not None:
        check_concept(concept)
    _check_free(Path(out).expanduser())
    return content


def _hooks(draft: Path, edits: list[Edit], lm: ModelAdapter, bundle: Bundle, trial: Trial) -> tuple[Check, list[str]]:
    plain = plain_model(lm)
    write_hooks(draft, edits, plain, bundle.provenance.template_args)
    script = read_hooks(draft)
    trial.check_prompt(script["prompt"](plain_tokenizer(lm), QUESTION))
    return trial.check(plain, lambda: script["apply"](plain, prompt_mask=trial.prompt_mask)), []


def _check_as_if_met(lm: ModelAdapter, bundle: Bundle, trial: Trial) -> Check:
    """A prompt that is not steered shows nothing of the steering. So each condition that it fails is turned round."""
    conditions, prompt = conditions_of(bundle.interventions), trial.tokens[0, : trial.prompt_mask.shape[1]].tolist()
    (met,) = conditions_met(lm, [tuple(prompt)], conditions, None)
    turned = {condition: condition if condition in met else ~condition for condition in conditions}

    def opened(part: Steer) -> Steer:
        items = (replace(item, conditions=tuple(turned[c] for c in item.conditions)) for item in part.interventions)
        return replace(part, interventions=tuple(items))

    bundle = Bundle([opened(part) for part in bundle.only_steering("be exported")])
    with tempfile.TemporaryDirectory() as folder:
        return _hooks(Path(folder), edits_of(bundle), lm, bundle, Trial.of(lm, bundle))[0]


def _weights(draft: Path, recipe: Recipe, lm: ModelAdapter, bundle: Bundle, trial: Trial) -> tuple[Check, list[str]]:
    copied, tokenizer = write_weights(draft, recipe, lm), load_tokenizer(str(draft), None)
    trial.check_prompt(steering.encode(tokenizer, QUESTION, bundle.provenance.template_args))
    if "model_type" in recipe.settings and not same_tokenizer(tokenizer, plain_tokenizer(lm)):
        raise ModelError("Declared as a Llama, this model would get another tokenizer. Use the hooks format.")
    reloaded, cautions = read_weights(draft, lm.dtype), list(recipe.cautions)
    if not copied and reloaded.config.model_type.endswith("_text"):
        cautions.append("The weights were saved from memory, so the checkpoint has no vision tower.")
    return trial.check(reloaded), cautions


def _gguf(draft: Path, offsets: Offsets, lm: ModelAdapter, bundle: Bundle, trial: Trial) -> tuple[Check, list[str]]:
    plain = plain_model(lm)
    write_gguf(draft, offsets, plain, f"{bundle!r} for {lm.info}")
    return trial.check(plain, lambda: apply_gguf(draft, plain)), []


_WRITERS: dict[Format, Callable[..., tuple[Check, list[str]]]] = {"hooks": _hooks, "weights": _weights, "gguf": _gguf}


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

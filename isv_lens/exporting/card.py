"""The card: a README that says what an export is, what it was measured to do, and how to load it."""

import json
import math
import re
from collections.abc import Sequence

from isv_lens.core.display import estimate, printable
from isv_lens.core.interventions import Intervention, conditions_of
from isv_lens.core.provenance import ModelInfo, library_versions, without_paths
from isv_lens.exporting.checking import Check
from isv_lens.exporting.gguf_format import FILE
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Steer
from isv_lens.scoring.effect import Effect, Reading, Sample

_USES = {
    "hooks": """With this folder on Python's path, and the model above loaded by transformers' `AutoModelForCausalLM`
and `AutoTokenizer`:

```python
import steering

ids = steering.prompt(tokenizer, "Will it rain?").to(model.device)
with steering.apply(model{mask}):
    tokens = model.generate(ids, max_new_tokens=64)
print(tokenizer.decode(tokens[0, ids.shape[1] :]))
```

It refuses a model of another shape, but cannot tell a fine-tune from the model above.""",
    "weights": """Load this folder like any checkpoint. The steering is in its weights, and is always on.
The source model's licence applies.""",
    "gguf": f"""With a GGUF conversion of the model above:

```sh
llama-server -m MODEL.gguf --control-vector {FILE}
```

The strength is in the file, so use it unscaled. llama.cpp checks its width, but not that it is for this model.""",
}
_RELOADS = {
    "hooks": "this folder's own script on a plain Hugging Face model",
    "weights": "this folder as transformers loads it",
    "gguf": "the file, read back and added to a Hugging Face model where llama.cpp adds it,",
}
_CONDITIONAL = (
    "Those figures count the prompts that its condition leaves unsteered, so they understate the damage to the others."
)
_WHOLE_MODEL = (
    "The checkpoint goes further: that direction is projected out of every matrix that writes to the residual stream, "
    "the embedding included. The effect and the check below are of this whole-model ablation."
)


def write_card(
    format: str,
    model: ModelInfo,
    bundle: Bundle,
    effect: Effect,
    check: Check,
    cautions: Sequence[str],
    whole_model: bool,
) -> str:
    about = [f"- Model: {_code(model.name)}" + (f" at {_code(model.revision)}" if model.revision else "")]
    about += [f"- With the adapter {_code(model.adapter)}"] if model.adapter else []
    about += [f"- Quantised to {model.quantize}"] if model.quantize else []
    about += [f"- Id of its weights, config, tokenizer, chat template and end tokens: {model.short_id}"]
    about += [f"- Chat template arguments: {_code(json.dumps(bundle.provenance.template_args))}"]
    masked = any(item.positions != "all" or item.conditions for item in bundle.interventions)
    sections = [
        f"# Steering for {_code(model.name)}, as {format}",
        "\n".join(about),
        *(f"**Caution.** {caution}" for caution in cautions),
        "## What it does",
        *(_steering(part, model) for part in bundle.parts if isinstance(part, Steer)),
        *[_WHOLE_MODEL] * whole_model,
        "## Measured effect",
        *describe_effect(effect),
        *[_CONDITIONAL] * any(item.conditions for item in bundle.interventions),
        *["The answers below are cut at a fixed length, or where they began to loop."] * bool(effect.samples),
        *map(_sample, effect.samples),
        "## Use",
        _USES[format].replace("{mask}", ", prompt_mask=ids.new_ones(ids.shape)" if masked else ""),
        "## Check",
        describe_check(format, check),
        "Written with " + ", ".join(f"{name} {version}" for name, version in library_versions().items()) + ".",
    ]
    return "\n\n".join(sections) + "\n"


def describe_effect(effect: Effect) -> list[str]:
    lines = ["The effect on the concept was not measured, because no concept (`--concept`) was given."]
    if effect.unsteered and effect.steered:
        before, after = effect.unsteered, effect.steered
        lines = [
            f"Score by {_code(without_paths(str(effect.scorer)))} on {effect.n_questions} test questions of "
            f"{_code(str(effect.concept))}, with 95% intervals: {_score(before)} unsteered, {_score(after)} steered."
        ]
        if effect.lead:
            doubt = "" if effect.lead[1] > 0 else " **That is not clearly better than no steering.**"
            lines.append(
                f"Chosen to {effect.goal} the concept, it has an effect of {estimate(*effect.lead, '+.3f')}.{doubt}"
            )
        if not math.isnan(before.degraded + after.degraded):
            lines.append(f"Degraded answers: {before.degraded:.0%} unsteered, {after.degraded:.0%} steered.")
    if effect.capability is not None:
        lines.append(f"Of the model's right answers to unrelated questions, {effect.capability:.0%} survive.")
    else:
        lines.append("Capability was not measured: the unsteered model knows too few of the quiz's answers.")
    if effect.limits in ("failed", "in doubt"):
        margin = ", by less than the sampling error" * (effect.limits == "in doubt")
        lines.append(f"**On test, this steering was over its search's limits on damage{margin}.**")
    if not math.isnan(effect.drift):
        lines.append(f"Drift on unrelated prompts (KL): {effect.drift:.3g} nats a token.")
    return lines


def describe_check(format: str, check: Check) -> str:
    return (
        f"Passed: on {check.n_tokens} tokens in {check.dtype}, {_RELOADS[format]} gave isv-lens's steered logits. "
        f"As shares of the logits' spread, its error is {check.error:.2g}, "
        f"and the steering's effect {check.effect:.2g}."
    )


def _steering(part: Steer, model: ModelInfo) -> str:
    settings, fitted = part.settings, part.provenance
    facts = [f"Concept {_code(fitted.concept)}"]
    if fitted.model.differences(model):
        facts.append(f"fitted on another model, {_code(str(fitted.model))}")
    if "method" in settings:
        facts.append(f"{_code(settings['method'])} with alpha {settings['alpha'] * settings.get('scale', 1):g}")
    facts.append(f"at {'/'.join(sorted({item.positions for item in part.interventions}))} positions")
    facts += [
        f"only for prompts that meet {_code(condition.name)} ({condition.accuracy:.0%} right on validation)"
        for condition in conditions_of(part.interventions)
    ]
    sites = ", ".join(f"{item.site} ({_action(item)})" for item in part.interventions)
    legend = "Each site, counted from 0 (a head is layer.head), with its signed alpha or its operator"
    return f"{', '.join(facts)}. {legend}:\n\n{sites}"


def _action(item: Intervention) -> str:
    actions = {"add": f"{item.coefficient:+g}", "ablate": "ablated", "clamp": f"clamped to {item.coefficient:g}"}
    return actions.get(item.operator.name, f"{item.operator.name} at {item.coefficient:+g}")


def _sample(sample: Sample) -> str:
    lines = {"Test question": sample.question, "Unsteered": sample.unsteered, "Steered": sample.steered}
    return "\n".join(f"- {label}: {_code(printable(text)) if text else 'nothing'}" for label, text in lines.items())


def _score(reading: Reading) -> str:
    return f"{reading.score:.3f} [{reading.ci_low:.3f}, {reading.ci_high:.3f}]"


def _code(text: str) -> str:
    """A user's text as a Markdown code span, inside which nothing is markup."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"

"""Steered text."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from isv_lens.core.errors import InputError
from isv_lens.core.progress import progress_bar
from isv_lens.data import as_prompts
from isv_lens.engine import Request, Sampling, decode
from isv_lens.hooks.bundle import as_bundle
from isv_lens.hooks.parts import Hook, Part, Recorder
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat, TemplateArgs


def generate(
    model: Model,
    prompts: Any,
    bundle: Sequence[Hook] | None = None,
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    seed: int = 0,
    template_args: TemplateArgs | None = None,
    transfer: bool = False,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> list[str]:
    """The model's answer to each prompt, up to the end of its turn.

    Args:
        prompts: one question or chat, a list of them, or rows: a DataFrame, a Dataset, dicts or a concept's split.
        bundle: steering, with any hooks of your own, which run ahead of it.
        temperature: 0 is greedy. Above it, each prompt's sample depends on `seed` and its place in the list.
        template_args: by default those that the bundle's vectors were fitted with.
        transfer: accept vectors from another model.
    """
    sampling, bundle, lm = Sampling(max_new_tokens, temperature, seed), as_bundle(bundle), ModelAdapter.of(model)
    bundle.check_model(lm, transfer)
    ours = [part for part in bundle.parts if isinstance(part, Part)]
    theirs = [part for part in bundle.parts if not isinstance(part, Part)]
    if any(isinstance(part, Recorder) for part in ours):
        raise InputError("generate regroups its prompts, so a probe has no one pass to record. Use run_with_hooks.")
    chat = Chat(lm, ours[0].provenance.template_args if ours and template_args is None else template_args)
    requests = [
        Request(chat.encode(prompt, room=max_new_tokens).prompt, bundle.interventions, stream)
        for stream, prompt in enumerate(as_prompts(prompts))
    ]
    if not requests:
        return []
    with (
        lm.model.hooks(fwd_hooks=theirs) if theirs else nullcontext(),
        progress_bar("Generating", len(requests), progress) as bar,
    ):
        answers = decode(lm, requests, sampling, batch_tokens, bar.update)
    return [lm.tokenizer.decode(list(answer)).strip() for answer in answers]

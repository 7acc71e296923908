"""What changed in each head between two checkpoints. Each has its own vectors and its own downstream heads."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import pandas as pd
import torch
from jaxtyping import Float

from isv_lens.analyses.diff.candidate import Candidate
from isv_lens.analyses.diff.result import HeadSettings
from isv_lens.analyses.spoof.response import RepresentationResponse, check_questions
from isv_lens.analyses.vectors.fit import fit_vectors
from isv_lens.core.sites import Site
from isv_lens.data import Concept, examples, questions
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import Chat

_SCORE = ["spoof", "ci_low", "ci_high"]
# Below this, even alpha 10 moves later heads by under a fifth of their deviation, and any small edit can turn the sign.
MIN_FLIP = 0.02


class Heads(NamedTuple):
    """One checkpoint's."""

    mu: Float[torch.Tensor, "layer head d_head"]
    chosen: Sequence[Site]  # for a spoof score
    frame: pd.DataFrame


def check_heads(models: Sequence[Candidate], concept: Concept, settings: HeadSettings) -> None:
    """All that either model would refuse, before the first is loaded."""
    check_questions(questions(concept.validation[: settings.max_questions], settings.setting))
    for model in models:
        chat = Chat(cast(ModelAdapter, model), settings.template_args)  # it needs only the tokenizer and the context
        for rows in (concept.train, concept.validation):
            for example in examples(rows, settings.setting):
                chat.encode(example.prompt, example.answer)


def measure_heads(
    model: Model,
    concept: Concept,
    settings: HeadSettings,
    chosen: Sequence[Site] | None,
    *,
    seed: int,
    batch_tokens: int | None,
    progress: bool,
) -> Heads:
    """Every head's vector, and the spoof scores of `chosen`, or of those that the settings name."""
    vectors = fit_vectors(
        model,
        concept,
        settings.setting,
        read=settings.read,
        template_args=settings.template_args,
        seed=seed,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    if chosen is None:
        ranked = vectors.top(settings.top_k, settings.min_auc) if settings.top_k else vectors.shape.all_heads()
        chosen = vectors.shape.heads(settings.heads) if settings.heads else ranked
    scores = pd.DataFrame(chosen, columns=Site._fields, dtype=int).assign(
        **dict.fromkeys(_SCORE, torch.nan), verdict="undefined"
    )
    if chosen and vectors.discriminative(settings.downstream_auc):  # a checkpoint may not detect the concept yet
        rows = concept.validation[: settings.max_questions]
        response = RepresentationResponse(
            model, vectors, rows, settings.downstream_auc, seed=seed, batch_tokens=batch_tokens, progress=progress
        )
        # Beside a steered score, the slope near zero shows a head that reverses, and so has no one sign to flip.
        measured = response.spoof_scores(chosen, settings.method, extras=settings.method != "gradient")
        scores = measured.to_frame()[list(scores)]
    frame = vectors.to_frame()[["layer", "head", "auc"]].merge(scores, how="left")
    return Heads(vectors.mu, chosen, frame.fillna({"verdict": "not scored"}))


def head_changes(first: Heads, second: Heads, min_auc: float) -> pd.DataFrame:
    """A row for each head. One has flipped if it is discriminative in both, with sure, sizeable and opposite scores."""
    frame = first.frame.merge(
        second.frame.rename(columns=lambda name: name if name in Site._fields else f"other_{name}")
    )
    mu, other_mu = (side.mu.double()[frame["layer"].tolist(), frame["head"].tolist()] for side in (first, second))
    sides = zip(frame["verdict"], frame["other_verdict"], strict=True)
    opposite = pd.Series([set(verdicts) == {"inverted", "regular"} for verdicts in sides])
    sizeable = frame[["spoof", "other_spoof"]].abs().min(axis=1) >= MIN_FLIP
    return frame.assign(
        auc_change=frame["other_auc"] - frame["auc"],
        cosine=((mu * other_mu).sum(1) / (mu.norm(dim=1) * other_mu.norm(dim=1))).clamp(-1, 1).numpy(),
        spoof_change=frame["other_spoof"] - frame["spoof"],
        flipped=opposite & sizeable & (frame[["auc", "other_auc"]].min(axis=1) >= min_auc),
    )

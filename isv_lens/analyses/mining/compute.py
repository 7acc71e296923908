"""Sweep, control, classify, select on validation, and measure again on test."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from isv_lens.analyses.mining.curve import MIN_ALPHAS
from isv_lens.analyses.mining.result import Mining, MiningSettings
from isv_lens.analyses.mining.split import Split
from isv_lens.analyses.spoof.response import RepresentationResponse, check_alphas
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.cache import HERE, Store, Workers
from isv_lens.core.errors import InputError
from isv_lens.core.sites import SiteLike
from isv_lens.data import Concept
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring import ScorerLike, Task, as_scorer
from isv_lens.scoring.evaluator import Evaluator, first_rows


def _both_signs(*sizes: float) -> tuple[float, ...]:
    return tuple(sorted(float(sign * size) for size in sizes for sign in (-1, 1)))


PAPER_ALPHAS = _both_signs(*range(1, 10), *range(10, 101, 10), 150, 200)
# App. D's open-ended procedure, where every alpha costs generation and judging.
JUDGE_ALPHAS = _both_signs(5, 10, 20)
JUDGE_TEST_ALPHAS = _both_signs(2.5, 5, *range(10, 71, 10))
JUDGE_EXTREMES = 6


def mine(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    heads: SiteLike | Iterable[SiteLike] | None = None,
    scorer: ScorerLike = "likelihood",
    *,
    alphas: Iterable[float] | None = None,
    stop_at_first: bool = False,
    extremes: int | None = None,
    scores: SpoofScores | None = None,
    max_questions: int | None = None,
    min_auc: float | None = None,
    downstream_auc: float | None = None,
    min_mono: float = 0.5,
    min_effect: float | None = None,
    n_selected: int = 3,
    seed: int = 0,
    transfer: bool = False,
    batch_tokens: int | None = None,
    progress: bool = True,
    memo: Store | None = None,
    workers: Workers = HERE,
) -> Mining:
    """Steer each head over a range of alphas, and classify it as ISV, RSV or neither by what the model does.

    Args:
        heads: by default every discriminative head.
        scorer: `"likelihood"`, `"choice"`, a `Judge`, or a function `(model, rows, bundle) -> scores`.
        alphas: by default the paper's 42, and with a judge its +-5, 10 and 20. 0 is always added.
        stop_at_first: stop each side at its first degraded alpha, instead of pruning each on its own.
        extremes: sweep only this many heads from each end of the spoof ranking. With a judge, 6 by default.
        scores: spare that ranking its passes, if they are `fast` scores with the same settings.
        max_questions: the most rows of validation, and of test.
        min_auc, min_mono, min_effect: Def. 4.1's thresholds. The effect's is by default what nine in ten
            random directions of the same norms stay below.
        n_selected: how many of each kind are checked on generated text and measured again on test.
        memo: keeps finished units; a later call with the same one does not repeat them.
        workers: from `ray_workers`.
    """
    scorer, lm = as_scorer(scorer), ModelAdapter.of(model)
    lm.check_owns(vectors.provenance, vectors.shape, transfer)
    settings = MiningSettings(
        model=lm.info,
        vectors=vectors.digest,
        scorer=scorer.settings,
        alphas=mining_alphas(alphas, scorer.reads_text),
        test_alphas=JUDGE_TEST_ALPHAS if scorer.reads_text and alphas is None else None,
        stop_at_first=stop_at_first,
        extremes=JUDGE_EXTREMES if extremes is None and scorer.reads_text else extremes,
        max_questions=max_questions,
        min_auc=vectors.provenance.min_auc if min_auc is None else min_auc,
        downstream_auc=vectors.provenance.downstream_auc if downstream_auc is None else downstream_auc,
        min_mono=min_mono,
        min_effect=min_effect,
        n_selected=n_selected,
        seed=seed,
    )
    _check(settings)
    if heads is None:
        vectors.require_discriminative(settings.min_auc)
    chosen = sorted(vectors.discriminative(settings.min_auc) if heads is None else vectors.shape.heads(heads))
    memo = {} if memo is None else memo

    def split(name: str) -> Split:
        rows = first_rows(concept.splits[name], max_questions, name)
        options: dict[str, Any] = {
            "seed": seed,
            "transfer": transfer,
            "batch_tokens": batch_tokens,
            "progress": progress,
            "workers": workers,
        }
        response = RepresentationResponse(lm.model, vectors, rows, settings.downstream_auc, **options)
        return Split(
            name,
            Evaluator(Task(lm, vectors, rows, batch_tokens, single_heads=True), scorer, memo, workers),
            response,
            settings,
            progress,
        )

    validation, test = split("validation"), split("test")
    vectors.require_unseen(row.stem for row in test.evaluator.task.rows)
    for own in (validation, test):
        own.evaluator.outcomes([()])  # a scorer that cannot work says so before the slow part
    if settings.extremes:
        fits = scores is not None and scores.settings == validation.response.settings("fast")
        spoof = {one.head: one.spoof for one in scores or () if fits and one.head in chosen and one.downstream}
        spoof |= validation.spoof({head: validation.response.alphas for head in chosen if head not in spoof}, "fast")
        ranked = sorted(spoof, key=lambda head: (spoof[head], head))
        chosen = sorted({*ranked[: settings.extremes], *ranked[-settings.extremes :]})
        if not chosen:
            raise InputError("None of these heads has a downstream head, so there is no spoof score to rank by.")
    validation.sweep(chosen, settings.alphas, stop_at_first, controls=True)
    threshold = validation.chance_effect() if min_effect is None else min_effect
    selected = validation.select(threshold)
    test.sweep(selected, settings.test_alphas or settings.alphas, stop_at_first or bool(settings.test_alphas), False)
    # The text check found where these heads break, and the scorer's own rule would not see it on test either.
    for head, alpha in validation.cuts:
        if head in test.curves:
            test.curves[head] = test.curves[head].cut_from(alpha)
    gaps = dict(validation.evaluator.gaps + test.evaluator.gaps)
    table = pd.DataFrame([*validation.rows(threshold, selected), *test.rows(threshold, selected)])
    curves = pd.DataFrame([*validation.points(), *test.points()])
    return Mining(table, curves, pd.DataFrame(validation.samples), float(threshold), settings, vectors.provenance, gaps)


def mining_alphas(alphas: Iterable[float] | None, reads_text: bool) -> tuple[float, ...]:
    given = check_alphas((JUDGE_ALPHAS if reads_text else PAPER_ALPHAS) if alphas is None else alphas)
    found = tuple(sorted({0.0, *given.tolist()}))
    if len(found) < MIN_ALPHAS or not found[0] < 0 < found[-1]:
        raise InputError(
            f"Mining needs at least {MIN_ALPHAS - 1} alphas beside 0, with both signs; got {given.tolist()}."
        )
    return found


def _check(settings: MiningSettings) -> None:
    for name, low, high in (
        ("min_mono", 1e-9, 1),
        ("min_effect", 0, math.inf),
        ("n_selected", 1, math.inf),
        ("extremes", 0, math.inf),
    ):
        if (value := getattr(settings, name)) is not None and not low <= value <= high:
            raise InputError(f"{name} is out of range: {value}.")

"""Sweep, control, classify, select on validation, and measure again on test."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from isv_lens.analyses.mining.config import MiningOptions
from isv_lens.analyses.mining.result import Mining, MiningSettings
from isv_lens.analyses.mining.split import Split
from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.config import takes
from isv_lens.core.errors import InputError
from isv_lens.core.sites import SiteLike
from isv_lens.data import Concept
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring import ScorerLike, Task, as_scorer
from isv_lens.scoring.evaluator import Evaluator, first_rows


@takes(MiningOptions, EngineOptions)
def mine(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    heads: SiteLike | Iterable[SiteLike] | None = None,
    scorer: ScorerLike = "likelihood",
    *,
    scores: SpoofScores | None = None,
    transfer: bool = False,
    **options: Any,
) -> Mining:
    """Steer each head over a range of alphas, and classify it as ISV, RSV or neither by what the model does.

    Args:
        heads: by default every discriminative head.
        scorer: `"likelihood"`, `"choice"`, `"text"`, `"regex:PATTERN"`, `"classifier:MODEL:LABEL"`, a `Judge`, or a
            function: `(question, answer) -> score`, or `(model, rows, bundle) -> scores`.
        scores: spare the ranking behind `extremes` its passes, if they are `fast` scores with the same settings.
    """
    scorer, lm, engine = as_scorer(scorer, concept), ModelAdapter.of(model), EngineOptions.take(options)
    lm.check_owns(vectors.provenance, vectors.shape, transfer)
    given, source = MiningOptions(**options), vectors.provenance
    defaults = {name: getattr(source, name) for name in ("min_auc", "downstream_auc") if getattr(given, name) is None}
    inputs: dict[str, Any] = {"model": lm.info, "vectors": vectors.digest, "scorer": scorer.settings}
    settings = MiningSettings(**dict(given) | defaults | given.grids(scorer.reads_text) | inputs, seed=engine.seed)
    if heads is None:
        vectors.require_discriminative(settings.min_auc)
    chosen = sorted(vectors.discriminative(settings.min_auc) if heads is None else vectors.shape.heads(heads))
    keywords: dict[str, Any] = engine.keywords | {"min_auc": settings.downstream_auc, "transfer": transfer}

    def split(name: str) -> Split:
        rows = first_rows(concept.splits[name], settings.max_questions, name)
        evaluator = Evaluator(Task(lm, rows, source, engine.batch_tokens, single_heads=True), scorer, engine.cache)
        response = RepresentationResponse(lm.model, vectors, rows, **keywords)
        return Split(name, evaluator, response, settings, engine.progress)

    validation, test = split("validation"), split("test")
    vectors.require_unseen(row.stem for row in test.evaluator.task.rows)
    for part in (validation, test):
        part.evaluator.outcomes([()])  # a scorer that cannot work says so before the slow part
    if settings.extremes:
        fits = scores is not None and scores.settings == validation.response.settings("fast")
        spoof = {one.head: one.spoof for one in scores or () if fits and one.head in chosen and one.downstream}
        spoof |= validation.spoof({head: validation.response.alphas for head in chosen if head not in spoof}, "fast")
        ranked = sorted(spoof, key=lambda head: (spoof[head], head))
        chosen = sorted({*ranked[: settings.extremes], *ranked[-settings.extremes :]})
        if not chosen:
            raise InputError("None of these heads has a downstream head, so there is no spoof score to rank by.")
    validation.sweep(chosen, settings.alphas, settings.stop_at_first, controls=True)
    threshold = validation.chance_effect() if settings.min_effect is None else settings.min_effect
    selected = validation.select(threshold)
    stop_at_first = settings.stop_at_first or bool(settings.test_alphas)
    test.sweep(selected, settings.test_alphas or settings.alphas, stop_at_first, controls=False)
    # The text check found where these heads break, and the scorer's own rule would not see it on test either.
    for head, alpha in validation.cuts:
        if head in test.curves:
            test.curves[head] = test.curves[head].cut_from(alpha)
    gaps = dict(validation.evaluator.gaps + test.evaluator.gaps)
    table = pd.DataFrame([*validation.rows(threshold, selected), *test.rows(threshold, selected)])
    curves = pd.DataFrame([*validation.points(), *test.points()])
    return Mining(table, curves, pd.DataFrame(validation.samples), float(threshold), settings, vectors.provenance, gaps)

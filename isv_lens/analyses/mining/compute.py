"""Sweep, control, classify, select on validation, and measure again on test."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from isv_lens.analyses.mining.config import MiningOptions, stage_sizes
from isv_lens.analyses.mining.race import Race, Stage
from isv_lens.analyses.mining.range_check import RangeCheck
from isv_lens.analyses.mining.result import Mining, MiningSettings
from isv_lens.analyses.mining.rows import head_rows, points
from isv_lens.analyses.operators.through import Through
from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.config import takes
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.sites import Site, SiteLike
from isv_lens.data import Concept, Row
from isv_lens.hooks import Bundle
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring import ScorerLike, Task, as_scorer
from isv_lens.scoring.evaluator import Evaluator, first_rows

_SPLITS = ("validation", "test")


@takes(MiningOptions, EngineOptions)
def mine(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    heads: SiteLike | Iterable[SiteLike] | None = None,
    scorer: ScorerLike = "likelihood",
    *,
    scores: SpoofScores | None = None,
    through: Bundle | None = None,
    transfer: bool = False,
    **options: Any,
) -> Mining:
    """Steer each head over a range of alphas, and classify it as ISV, RSV or neither by what the model does.

    Args:
        heads: by default every discriminative head, or those of `through`.
        scorer: `"likelihood"`, `"choice"`, `"text"`, `"regex:PATTERN"`, `"classifier:MODEL:LABEL"`, a `Judge`, or a
            function: `(question, answer) -> score`, or `(model, rows, bundle) -> scores`.
        scores: spare the ranking behind `extremes` its passes, if they are `fast` scores with the same settings.
        through: a bundle that steers each head once, such as `affine` or `fit_kernel` gives. Alpha then takes the
            place of its strength. Random directions are still added.
    """
    scorer, lm, engine = as_scorer(scorer, concept), ModelAdapter.of(model), EngineOptions.take(options)
    lm.check_owns(vectors.provenance, vectors.shape, transfer)
    given, source = MiningOptions(**options), vectors.provenance
    defaults = {name: getattr(source, name) for name in ("min_auc", "downstream_auc") if getattr(given, name) is None}
    inputs: dict[str, Any] = {"model": lm.info, "vectors": vectors.digest, "scorer": scorer.settings}
    operators = None if through is None else Through.of(through, vectors, lm, transfer)
    if operators:
        operators = operators if heads is None else operators.only(vectors.shape.heads(heads))
        heads, scores, inputs["operator"] = list(operators.items), None, operators.name
    settings = MiningSettings(**dict(given) | defaults | given.grids(scorer.reads_text) | inputs, seed=engine.seed)
    if heads is None:
        vectors.require_discriminative(settings.min_auc)
    chosen = sorted(vectors.discriminative(settings.min_auc) if heads is None else vectors.shape.heads(heads))
    keywords: dict[str, Any] = engine.keywords | {"min_auc": settings.downstream_auc, "transfer": transfer}
    keywords["through"] = through

    def stage(rows: tuple[Row, ...]) -> Stage:
        evaluator = Evaluator(Task(lm, rows, source, engine.batch_tokens, single_heads=True), scorer, engine.cache)
        response = RepresentationResponse(lm.model, vectors, rows, **keywords)
        evaluator.outcomes([()])  # a scorer that cannot work says so before the slow part
        return Stage(evaluator, response)

    rows, test_rows = (first_rows(concept.splits[name], settings.max_questions, name) for name in _SPLITS)
    vectors.require_unseen(row.stem for row in test_rows)
    on_all, on_test, stages = stage(rows), stage(test_rows), []
    shuffled = np.random.default_rng(settings.seed).permutation(len(rows))  # a file's rows may be sorted
    for size in stage_sizes(len(rows), settings.scorer["name"])[:-1] if settings.race else ():
        with suppress(DataError):  # few rows may, by chance, repeat one question or all get one letter
            stages.append(stage(tuple(rows[i] for i in sorted(shuffled[:size]))))
    if settings.extremes:
        chosen = _extremes(on_all, chosen, settings.extremes, scores)

    validation = Race("validation", [*stages, on_all], vectors, settings, engine.progress, operators)
    validation.start(dict.fromkeys(chosen, settings.alphas))
    check = RangeCheck(on_all.evaluator, concept.validation + concept.train, operators or vectors)
    selected = select(validation, check)
    test = validation.retest(selected, on_test)
    gaps = dict(on_all.evaluator.gaps + on_test.evaluator.gaps)
    heads_table = [*head_rows(validation, selected, settings.extras), *head_rows(test, selected, True)]
    frames = heads_table, [*points(validation), *points(test)], check.samples
    table, curves, samples = map(pd.DataFrame, frames)
    return Mining(table, curves, samples, validation.threshold, settings, vectors.provenance, gaps)


def select(race: Race, check: RangeCheck) -> list[Site]:
    """The strongest of each kind. A head whose range shrinks under the text check may give way to the next."""
    checked = set(race.heads) if check.evaluator.scorer.reads_text else set()
    while unseen := [head for head in race.leaders() if head not in checked]:
        sides = [(head, race.heads[head].curve.side(sign)) for head in unseen for sign in (-1, 1)]
        for head, alpha in check.cuts(sides, race.progress):
            race.cut(head, alpha)
        checked.update(unseen)
    return race.leaders()


def _extremes(stage: Stage, heads: list[Site], n: int, scores: SpoofScores | None) -> list[Site]:
    """The `n` heads at each end of the spoof ranking."""
    fits = scores is not None and scores.settings == stage.response.settings("fast")
    spoof = {score.head: score.spoof for score in scores or () if fits and score.head in heads and score.downstream}
    spoof |= stage.spoof({head: stage.response.alphas for head in heads if head not in spoof}, "fast")
    if not (ranked := sorted(spoof, key=lambda head: (spoof[head], head))):
        raise InputError("None of these heads has a downstream head, so there is no spoof score to rank by.")
    return sorted({*ranked[:n], *ranked[-n:]})

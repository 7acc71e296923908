"""Search on validation, and report on test once."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.steering.grid import Cell, Goal, Search, choose, search_grids
from isv_lens.analyses.steering.held_out import Report
from isv_lens.analyses.steering.optimise import Learned, check_trainable, optimised_searches
from isv_lens.analyses.steering.result import ItiSearch, ItiSettings, with_effect
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.cache import HERE, Store, Workers
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Shape
from isv_lens.core.stats import N_REPLICATES
from isv_lens.data import Concept
from isv_lens.hooks import iti, iti_rrf
from isv_lens.hooks.factories import Ranking, Scaling
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring import ScorerLike, Task, as_scorer
from isv_lens.scoring.evaluator import Evaluator, first_rows

PAPER_KS = (8, 16, 32, 64, 96, 128)
PAPER_ALPHAS = (0.25, 0.5, 0.75, *range(1, 11), 12.5, 15, 17.5, 20, 25, 30)
VALIDATION_QUESTIONS = 200


def search_iti(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    scores: SpoofScores | None = None,
    scorer: ScorerLike = "likelihood",
    *,
    ks: Iterable[int] | None = None,
    alphas: Iterable[float] | None = None,
    goals: Iterable[Goal] = ("promote", "suppress"),
    max_questions: int | None = VALIDATION_QUESTIONS,
    max_test_questions: int | None = None,
    ranking: Ranking = None,
    scaling: Scaling = "raw",
    optimise: Learned | None = None,
    seed: int = 0,
    transfer: bool = False,
    batch_tokens: int | None = None,
    progress: bool = True,
    memo: Store | None = None,
    workers: Workers = HERE,
) -> ItiSearch:
    """Give ITI and ITI-RRF each its own search for k and alpha, and compare the two choices on test.

    Args:
        scores: spoof scores for the top `max(ks)` heads. By default they are measured, with `fast`.
        scorer: `"likelihood"`, `"choice"`, a `Judge`, or a function `(model, rows, bundle) -> scores`.
        ks, alphas: the grid; by default the paper's. Alphas are sizes, and the goal gives the sign.
        max_questions: the most validation rows.
        ranking, scaling: as in `iti`.
        optimise: also start from ITI-RRF's choice, and learn its `"coefficients"` or `"vectors"` on train.
        memo: keeps finished units; a later call with the same one does not repeat them.
        workers: from `ray_workers`.
    """
    scorer, lm, memo = as_scorer(scorer), ModelAdapter.of(model), {} if memo is None else memo
    lm.check_owns(vectors.provenance, vectors.shape, transfer)
    ks, alphas = check_grid(ks, alphas, vectors.shape)
    goals = check_goals(goals)
    if optimise is not None:
        check_trainable(concept.train, optimise)
    validation, test = (
        Evaluator(Task(lm, vectors, first_rows(concept.splits[name], most, name), batch_tokens), scorer, memo, workers)
        for name, most in (("validation", max_questions), ("test", max_test_questions))
    )
    plain = partial(iti, vectors, ranking=ranking, scaling=scaling)
    heads = [item.site for item in plain(ks[-1], 1).interventions]
    vectors.require_unseen(row.stem for row in test.task.rows)
    for evaluator in (validation, test):
        evaluator.outcomes([()])  # a scorer that cannot work says so before the slow part
    if scores is None:
        options: dict[str, Any] = {
            "seed": seed,
            "transfer": transfer,
            "batch_tokens": batch_tokens,
            "progress": progress,
            "workers": workers,
        }
        scores = RepresentationResponse(lm.model, vectors, validation.task.rows, **options).spoof_scores(heads)
    makers = {"iti": plain, "iti-rrf": partial(iti_rrf, vectors, scores, ranking=ranking, scaling=scaling)}
    makers["iti-rrf"](ks[-1], 1)  # refuses scores that do not cover these heads

    cells: dict[tuple[str, Goal], list[Cell]] = {}
    chosen: dict[tuple[str, Goal], Cell | None] = {}

    def search(searches: dict[tuple[str, Goal], Search]) -> None:
        total = sum(len(one.ks) * len(one.alphas) for one in searches.values())
        with progress_bar("Searching k and alpha", total, progress) as bar:
            cells.update(zip(searches, search_grids(validation, list(searches.values()), bar.update), strict=True))
        chosen.update({key: choose(validation, cells[key], key[1]) for key in searches})

    search({(method, goal): Search(make, goal, ks, alphas) for goal in goals for method, make in makers.items()})
    if optimise:
        train = replace(validation, task=replace(validation.task, rows=concept.train), _seen={})
        starts = {goal: start for goal in goals if (start := chosen["iti-rrf", goal])}
        with progress_bar("Optimising", len(starts), progress) as bar:
            searches = optimised_searches(train, starts, optimise, seed, lambda _: bar.update())
        search({("optimised", goal): own for goal, own in searches.items()})
    columns = ("k", "alpha", "score", "degraded", "degraded_share")
    grid = [
        {
            "method": method,
            "goal": goal,
            **{name: getattr(cell, name) for name in columns},
            "chosen": cell is chosen[method, goal],
        }
        for (method, goal), own in cells.items()
        for cell in own
    ]

    report = Report(test, stats.resample_counts([row.stem for row in test.task.rows], N_REPLICATES, seed))
    with progress_bar("Measuring on test", len(goals), progress) as bar:
        for goal in goals:
            report.add_goal(goal, {m: chosen.get((m, goal)) for m in (*makers, *["optimised"] * bool(optimise))}, seed)
            bar.update()
    settings = ItiSettings(
        model=lm.info,
        vectors=vectors.digest,
        scorer=scorer.settings,
        spoof=scores.settings,
        ks=ks,
        alphas=alphas,
        n_validation=len(validation.task.rows),
        n_test=len(test.task.rows),
        ranking="auc" if ranking is None else "given",
        scaling=scaling,
        optimise=optimise,
        seed=seed,
    )
    gaps = dict(validation.gaps + test.gaps)
    table = report.table()
    bundles = {
        f"{method}-{goal}": with_effect(cell.bundle, table, method, goal, settings, concept.name)
        for (method, goal), cell in chosen.items()
        if cell
    }
    return ItiSearch(
        table, pd.DataFrame(grid), pd.DataFrame(report.samples), bundles, settings, vectors.provenance, gaps
    )


def check_grid(
    ks: Iterable[float] | None, alphas: Iterable[float] | None, shape: Shape
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    n_heads = shape.n_layers * shape.n_heads
    ks = sorted({min(k, n_heads) for k in PAPER_KS} if ks is None else set(ks))
    alphas = sorted(set(PAPER_ALPHAS if alphas is None else alphas))
    if not ks or not all(1 <= k <= n_heads and k == int(k) for k in ks):
        raise InputError(f"ks must be whole numbers from 1 to {n_heads}, the model's number of heads; got {ks}.")
    if not alphas or not all(0 < alpha < math.inf for alpha in alphas):
        raise InputError(f"alphas must be positive: suppressing tries their negatives. Got {alphas}.")
    return tuple(map(int, ks)), tuple(map(float, alphas))


def check_goals(goals: Iterable[Goal]) -> tuple[Goal, ...]:
    found: tuple[Any, ...] = (goals,) if isinstance(goals, str) else tuple(dict.fromkeys(goals))
    for goal in found or [None]:
        check_option("goal", goal, Goal)
    return found

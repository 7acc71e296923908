"""Search on validation, and report on test once."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import pandas as pd

from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.steering.config import Goal, LimitOptions, SearchOptions
from isv_lens.analyses.steering.grid import Cell, Search, choose, search_grids
from isv_lens.analyses.steering.held_out import HeldOut
from isv_lens.analyses.steering.limits import Limits
from isv_lens.analyses.steering.optimise import check_trainable, optimised_searches
from isv_lens.analyses.steering.result import ItiSearch, ItiSettings, with_effect
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.config import takes
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site
from isv_lens.data import Concept, Row
from isv_lens.data.quiz import load_quiz
from isv_lens.hooks import iti, iti_rrf
from isv_lens.hooks.factories import Ranking
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring import ScorerLike, Task, as_scorer
from isv_lens.scoring.damage import LEAST_KNOWN, Damage
from isv_lens.scoring.evaluator import CHECK_QUESTIONS, Evaluator, first_rows


@takes(SearchOptions, EngineOptions)
def search_iti(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    scores: SpoofScores | Callable[[tuple[Site, ...]], SpoofScores] | None = None,
    scorer: ScorerLike = "likelihood",
    *,
    goals: Iterable[Goal] = ("promote", "suppress"),
    ranking: Ranking = None,
    transfer: bool = False,
    **options: Any,
) -> ItiSearch:
    """Give ITI and ITI-RRF each its own search for k and alpha, and compare the two choices on test.

    Args:
        scores: spoof scores for the top `max(ks)` heads, or a function from those heads to their scores. By default
            they are measured, with `fast`.
        scorer: as in `mine`.
        ranking: as in `iti`.
    """
    scorer, lm, engine = as_scorer(scorer, concept), ModelAdapter.of(model), EngineOptions.take(options)
    given, goals = SearchOptions(**options), check_goals(goals)
    lm.check_owns(vectors.provenance, vectors.shape, transfer)
    (ks, alphas), optimise, scaling = given.grid(vectors.shape), given.optimise, given.scaling
    if optimise is not None:
        check_trainable(concept.train)

    def on(rows: tuple[Row, ...]) -> Evaluator:
        return Evaluator(Task(lm, rows, vectors.provenance, engine.batch_tokens), scorer, engine.cache)

    validation = on(first_rows(concept.validation, given.max_questions, "validation"))
    test = on(first_rows(concept.test, given.max_test_questions, "test"))
    # Each split has its half of the quiz. Train questions make up for a small validation split.
    quiz, by_paper = load_quiz(given.quiz), given.rule == "paper"
    if len(quiz) < 2 * LEAST_KNOWN:
        raise InputError(f"A quiz needs at least {2 * LEAST_KNOWN} questions, half of them for test; got {len(quiz)}.")
    limits = Limits(given, Damage(validation, concept.validation + concept.train, quiz[::2]))
    on_test = Limits(given, Damage(test, test.task.rows[: CHECK_QUESTIONS if by_paper else None], quiz[1::2]))
    plain = partial(iti, vectors, ranking=ranking, scaling=scaling)
    heads = tuple(item.site for item in plain(ks[-1], 1).interventions)
    vectors.require_unseen(row.stem for row in test.task.rows)
    for evaluator in (validation, test):
        evaluator.outcomes([()])  # a scorer that cannot work says so before the slow part
    if scores is None:
        response = RepresentationResponse(lm.model, vectors, validation.task.rows, transfer=transfer, **engine.keywords)
        scores = response.spoof_scores(heads, extras=False)
    elif callable(scores):
        scores = scores(heads)
    makers = {"iti": plain, "iti-rrf": partial(iti_rrf, vectors, scores, ranking=ranking, scaling=scaling)}
    makers["iti-rrf"](ks[-1], 1)  # refuses scores that do not cover these heads

    cells: dict[tuple[str, Goal], list[Cell]] = {}
    chosen: dict[tuple[str, Goal], Cell | None] = {}

    def search(searches: dict[tuple[str, Goal], Search]) -> None:
        total = sum(len(one.ks) * len(one.alphas) for one in searches.values())
        with progress_bar("Searching k and alpha", total, engine.progress) as bar:
            cells.update(zip(searches, search_grids(validation, list(searches.values()), bar.update), strict=True))
        with progress_bar("Checking the best for damage", len(searches), engine.progress) as bar:
            for key in searches:
                chosen[key] = choose(cells[key], key[1], limits.allow)
                bar.update()

    search({(method, goal): Search(make, goal, ks, alphas) for goal in goals for method, make in makers.items()})
    if optimise:
        starts = {goal: start for goal in goals if (start := chosen["iti-rrf", goal])}
        with progress_bar("Optimising", len(starts), engine.progress) as bar:
            searches = optimised_searches(on(concept.train), starts, optimise, engine.seed, lambda _: bar.update())
        search({("optimised", goal): own for goal, own in searches.items()})
    columns = ("k", "alpha", "score", "degraded", "degraded_share", "capability", "added_degraded")
    tried = [(*key, *attrgetter(*columns)(cell), cell is chosen[key]) for key in cells for cell in cells[key]]
    grid = pd.DataFrame(tried, columns=["method", "goal", *columns, "chosen"])

    held_out, methods = HeldOut(test, on_test), [*makers, *["optimised"] * bool(optimise)]
    with progress_bar("Measuring on test", len(goals), engine.progress) as bar:
        for goal in goals:
            held_out.add_goal(goal, {method: chosen.get((method, goal)) for method in methods}, engine.seed)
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
        n_known=len(on_test.damage.known),
        **given.model_dump(include=set(LimitOptions.model_fields)),
        seed=engine.seed,
    )
    gaps = dict(validation.gaps + test.gaps)
    table = held_out.table()
    bundles = {
        f"{method}-{goal}": with_effect(cell.bundle, table, method, goal, settings, concept.name)
        for (method, goal), cell in chosen.items()
        if cell
    }
    return ItiSearch(table, grid, pd.DataFrame(held_out.samples), bundles, settings, vectors.provenance, gaps)


def check_goals(goals: Iterable[Goal]) -> tuple[Goal, ...]:
    found: tuple[Any, ...] = (goals,) if isinstance(goals, str) else tuple(dict.fromkeys(goals))
    for goal in found or [None]:
        check_option("goal", goal, Goal)
    return found

"""The search, narrowed to the paper's two methods, with random flips as a control."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.spoof.response import RepresentationResponse
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.steering.config import N_RANDOM_FLIPS, N_STEPS, Goal, SearchOptions, check_goals
from isv_lens.analyses.steering.held_out import Entry, shuffled_signs
from isv_lens.analyses.steering.optimise import check_trainable
from isv_lens.analyses.steering.result import ItiSearch, ItiSettings
from isv_lens.analyses.steering.search import Search, head_contests
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.config import takes
from isv_lens.core.sites import Site
from isv_lens.data import Concept
from isv_lens.hooks import Bundle, iti, iti_rrf
from isv_lens.hooks.factories import Ranking
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring import ScorerLike, as_scorer


@takes(SearchOptions, EngineOptions)
def search_iti(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    scores: SpoofScores | Callable[[tuple[Site, ...]], SpoofScores] | None = None,
    scorer: ScorerLike | None = None,
    *,
    goals: Iterable[Goal] = ("promote", "suppress"),
    ranking: Ranking = None,
    transfer: bool = False,
    **options: Any,
) -> ItiSearch:
    """Give ITI and ITI-RRF each its own search for k and alpha, and compare the two choices on test.

    Args:
        scores: spoof scores for the top `max(ks)` heads, or a function from those heads to their scores. By default
            their signs are measured.
        scorer: as in `mine`. By default `"text"`, and by the paper's rule `"likelihood"`.
        ranking: as in `iti`.
    """
    lm, engine = ModelAdapter.of(model), EngineOptions.take(options)
    given, goals = SearchOptions(**options), check_goals(goals)
    lm.check_owns(vectors.provenance, vectors.shape, transfer)
    (ks, alphas), optimise, scaling = given.grid(vectors.shape), given.optimise, given.scaling
    if optimise is not None:
        check_trainable(concept.train)
    scorer = as_scorer(given.usual_scorer if scorer is None else scorer, concept)
    search = Search(lm, concept, vectors.provenance, scorer, given, engine, given.max_questions)
    plain = partial(iti, vectors, ranking=ranking, scaling=scaling)
    heads = tuple(item.site for item in plain(ks[-1], 1).interventions)
    vectors.require_unseen(row.stem for row in search.test.task.rows)
    search.try_scorer()
    if scores is None:
        rows = search.validation.task.rows
        response = RepresentationResponse(lm.model, vectors, rows, transfer=transfer, **engine.keywords)
        scores = response.spoof_scores(heads, given.usual_method, extras=False)
    elif callable(scores):
        scores = scores(heads)
    makers = {"iti": plain, "iti-rrf": partial(iti_rrf, vectors, scores, ranking=ranking, scaling=scaling)}
    makers["iti-rrf"](ks[-1], 1)  # refuses scores that do not cover these heads

    n_learned = len(goals) * bool(optimise)
    lines = [len(ks)] * 2 * len(goals) + [1] * n_learned
    with search.progress(
        lines, 1 + (2 + N_RANDOM_FLIPS * given.controls) * len(goals) + n_learned, n_learned * N_STEPS
    ):
        search.run([contest for goal in goals for contest in head_contests(makers, goal, ks, alphas)])
        if optimise:
            search.run(search.optimised({goal: search.chosen("iti-rrf", goal) for goal in goals}, optimise, N_STEPS))
        held_out = search.on_test([entry for goal in goals for entry in _entries(search, goal, given.controls)])
    settings = ItiSettings(
        **search.settings,
        vectors=vectors.digest,
        spoof=scores.settings,
        ks=ks,
        alphas=alphas,
        ranking="auc" if ranking is None else "given",
        scaling=scaling,
        optimise=optimise,
    )
    table, bundles = held_out.table.join(held_out.leads("gain", dict.fromkeys(goals, "iti"))), search.bundles(held_out)
    return ItiSearch(table, search.grid(), held_out.samples, bundles, settings, vectors.provenance, search.gaps)


def _entries(search: Search, goal: Goal, controls: bool) -> list[Entry]:
    entries, flipped = search.entries(goal), search.chosen("iti-rrf", goal)
    if controls and flipped and isinstance(flipped.made, Bundle):
        entries.append(
            Entry("random-flip", goal, flipped, shuffled_signs(flipped.made.interventions, search.engine.seed))
        )
    return entries

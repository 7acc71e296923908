"""One residual-stream direction for a concept, by a search over layer and position (Arditi et al. 2024)."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from isv_lens.analyses.layers.config import LayerOptions
from isv_lens.analyses.layers.result import LayerSearch
from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.vectors.fit import describe_fit, fit
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.cache import call
from isv_lens.core.config import takes
from isv_lens.core.errors import DataError
from isv_lens.core.interventions import Steering
from isv_lens.core.progress import progress_bar
from isv_lens.core.provenance import Provenance
from isv_lens.data import Concept, Row
from isv_lens.hooks import ablate, steer
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import TemplateArgs
from isv_lens.scoring import ScorerLike, Task, as_scorer
from isv_lens.scoring.evaluator import Evaluator, first_rows
from isv_lens.scoring.protocol import MAX_DEGRADED

_DEPTH = 0.8  # later directions only push the answer's own tokens
_SLIGHT = 0.1  # of the largest change among those that work. Most directions move a score a little, in either way
Operators = dict[str, Steering]  # "ablated" and "added"


@takes(LayerOptions, EngineOptions)
def search_layers(
    model: Model,
    concept: Concept,
    scorer: ScorerLike = "likelihood",
    *,
    template_args: TemplateArgs | None = None,
    **options: Any,
) -> LayerSearch:
    """Choose the direction whose ablation lowers the score most, among those that also raise it when added.

    Its ablation must drift by at most `max_drift` on unrelated prompts, and both operators must leave sound text.

    Args:
        scorer: as in `mine`. Labelled prompts have no answers, so they take `Openings` or a function; the direction
            is then ablated on the positive prompts and added on the negative ones.
    """
    scorer, lm, engine = as_scorer(scorer, concept), ModelAdapter.of(model), EngineOptions.take(options)
    given, shape = LayerOptions(**options), lm.grid("resid")
    layers = range(math.ceil(_DEPTH * shape.n_layers)) if given.layers is None else given.layers
    sites, alpha = sorted(shape.heads(list(layers))), given.alpha
    describe = partial(describe_fit, lm, concept, "open-ended", "resid", "mean")
    sources = [describe(position, template_args, engine.seed) for position in given.positions]

    def fitted(source: Provenance) -> Vectors:
        work = partial(fit, lm, concept, source, "mean", None, engine.batch_tokens, engine.progress)
        return call(engine.workers, work)

    def evaluators(split: str) -> dict[str, Evaluator]:
        rows = _rows(concept, split, given.max_questions)
        tasks = {name: Task(lm, rows[name], sources[0], engine.batch_tokens) for name in rows}
        return {name: Evaluator(task, scorer, engine.cache) for name, task in tasks.items()}

    validation, test = evaluators("validation"), evaluators("test")
    # A scorer that cannot work says so before the slow part.
    usual = {name: evaluator.outcomes([()])[0].sound for name, evaluator in validation.items()}
    # Where the two sides have not yet parted, there is no direction.
    candidates = [(vectors, site) for vectors in map(fitted, sources) for site in sites if vectors.mu[site].any()]
    if not candidates:
        raise DataError("The two sides do not differ at these positions, so there is no direction to try.")
    operators: list[Operators] = [
        {"ablated": ablate(v, site, every_layer=True).interventions, "added": steer(v, site, alpha).interventions}
        for v, site in candidates
    ]
    grid = pd.DataFrame(
        {"position": v.provenance.read, "layer": site.layer, "auc": float(v.auc[site])} for v, site in candidates
    )
    with progress_bar("Trying directions", 2 * len(grid), engine.progress) as bar:
        for name, evaluator in validation.items():
            outcomes = evaluator.outcomes_of([[own[name]] for own in operators], lambda _: bar.update())
            grid[name] = [np.ma.masked_invalid(one.sound - usual[name]).mean() or 0.0 for (one,) in outcomes]
    best = _choose(grid, operators, validation, given.max_drift)

    vectors = candidates[best or 0][0]
    readers = fitted(vectors.provenance.model_copy(update={"site": "head"}))
    tested = [] if best is None else [_on_test(name, test[name], operators[best][name]) for name in test]
    settings = {"scorer": scorer.settings, **given.model_dump(include={"alpha", "max_drift", "max_questions"})}
    return LayerSearch(grid, pd.DataFrame(tested), replace(vectors, head_vectors=readers), settings)


def _rows(concept: Concept, split: str, most: int | None) -> dict[str, tuple[Row, ...]]:
    """Paired rows have both sides, and so serve both operators."""
    sides = {"ablated": "positive", "added": "negative"}
    own = concept.splits[split]
    return {name: first_rows([row for row in own if getattr(row, side)], most, split) for name, side in sides.items()}


def _choose(
    grid: pd.DataFrame, operators: list[Operators], evaluators: dict[str, Evaluator], max_drift: float
) -> int | None:
    """Fills in `drift` and `status`. Text is generated only for the best candidates, best first."""
    gains = grid[["ablated", "added"]] * [-1, 1]
    signs_fit = (gains > 0).all(axis=1)
    works = signs_fit & (gains > _SLIGHT * gains[signs_fit].max()).all(axis=1)
    grid["drift"] = math.nan
    grid["status"] = np.select(
        [works, signs_fit, grid["added"] > 0], ["weaker", "slight", "ablating does not lower"], "adding does not raise"
    )
    # Slight ones come last, and are not dropped: those that outdo them may all fail.
    for i in grid.assign(slight=~works)[signs_fit].sort_values(["slight", "ablated"]).index:
        (drift,) = evaluators["ablated"].drifts([operators[i]["ablated"]])
        reports = (evaluator.texts([operators[i][name]])[0] for name, evaluator in evaluators.items())
        degraded = drift <= max_drift and any(report["excess"] > MAX_DEGRADED for report in reports)
        status = "drifts" if drift > max_drift else "degraded" if degraded else "chosen"
        grid.loc[i, ["drift", "status"]] = drift, status
        if status == "chosen":
            return i
    return None


def _on_test(name: str, evaluator: Evaluator, steering: Steering) -> dict[str, Any]:
    before, after = (outcome.sound for outcome in evaluator.outcomes([(), steering]))
    interval = stats.mean_interval(after - before, [row.stem for row in evaluator.task.rows])
    change = dict(zip(("change", "ci_low", "ci_high"), interval, strict=True))
    return {"operator": name, "unsteered": np.nanmean(before), "score": np.nanmean(after), **change, "n": len(before)}

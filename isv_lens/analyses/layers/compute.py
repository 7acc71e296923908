"""One residual-stream direction for a concept, by a search over layer and position (Arditi et al. 2024)."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from isv_lens.analyses.layers.result import LayerSearch
from isv_lens.analyses.vectors.fit import describe_fit, fit, fit_vectors
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import stats
from isv_lens.core.cache import Store
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.interventions import Steering
from isv_lens.core.progress import progress_bar
from isv_lens.core.stats import N_REPLICATES
from isv_lens.data import Concept, Row
from isv_lens.hooks import ablate, steer
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.models.chat import TemplateArgs
from isv_lens.scoring import ScorerLike, Task, as_scorer
from isv_lens.scoring.evaluator import Evaluator, first_rows
from isv_lens.scoring.protocol import MAX_DEGRADED

_DEPTH = 0.8  # later directions only push the answer's own tokens
Operators = dict[str, Steering]  # "ablated" and "added"


def search_layers(
    model: Model,
    concept: Concept,
    scorer: ScorerLike = "likelihood",
    *,
    positions: Iterable[int] = (-1,),
    layers: Iterable[int] | None = None,
    alpha: float = 1.0,
    max_drift: float = 0.1,
    max_questions: int | None = 32,
    template_args: TemplateArgs | None = None,
    seed: int = 0,
    batch_tokens: int | None = None,
    progress: bool = True,
    memo: Store | None = None,
) -> LayerSearch:
    """Choose the direction whose ablation lowers the score most, among those that also raise it when added.

    Its ablation must drift by at most `max_drift` on unrelated prompts, and both operators must leave sound text.

    Args:
        scorer: as in `mine`. Labelled prompts have no answers, so they take `Openings` or a function; the direction
            is then ablated on the positive prompts and added on the negative ones.
        positions: negative indices from a text's end. For labelled prompts, those are the template's closing tokens.
        layers: by default the first four fifths.
        max_questions: the most rows for each operator, on validation and on test.
    """
    scorer, lm, memo = as_scorer(scorer), ModelAdapter.of(model), {} if memo is None else memo
    shape, positions = lm.grid("resid"), list(dict.fromkeys(positions))
    sites = sorted(shape.heads(range(math.ceil(_DEPTH * shape.n_layers)) if layers is None else layers))
    if not positions or not all(isinstance(position, int) and position < 0 for position in positions):
        raise InputError(f"positions must be negative indices, such as [-1, -2]; got {positions}.")
    if not (alpha > 0 and max_drift > 0):
        raise InputError(f"alpha and max_drift must be above 0; got {alpha} and {max_drift}.")
    sources = [describe_fit(lm, concept, "open-ended", "resid", "mean", p, template_args, seed) for p in positions]
    rows = {name: _rows(concept, name, max_questions) for name in ("validation", "test")}

    def evaluators(vectors: Vectors, split: str) -> dict[str, Evaluator]:
        return {
            name: Evaluator(Task(lm, vectors, own, batch_tokens), scorer, memo) for name, own in rows[split].items()
        }

    fits = [fit(lm, concept, sources[0], "mean", None, batch_tokens, progress)]
    validation = evaluators(fits[0], "validation")
    usual = {
        name: evaluator.outcomes([()])[0].sound for name, evaluator in validation.items()
    }  # or the scorer refuses, early
    fits += [fit(lm, concept, source, "mean", None, batch_tokens, progress) for source in sources[1:]]
    # Where the two sides have not yet parted, there is no direction.
    candidates = [(vectors, site) for vectors in fits for site in sites if vectors.mu[site].any()]
    if not candidates:
        raise DataError("The two sides do not differ at these positions, so there is no direction to try.")
    operators: list[Operators] = [
        {"ablated": ablate(v, site, every_layer=True).interventions, "added": steer(v, site, alpha).interventions}
        for v, site in candidates
    ]
    grid = pd.DataFrame(
        {"position": v.provenance.read, "layer": site.layer, "auc": float(v.auc[site])} for v, site in candidates
    )
    with progress_bar("Trying directions", 2 * len(grid), progress) as bar:
        for name, evaluator in validation.items():
            outcomes = evaluator.outcomes_of([[own[name]] for own in operators], lambda _: bar.update())
            grid[name] = [np.ma.masked_invalid(one.sound - usual[name]).mean() or 0.0 for (one,) in outcomes]
    best = _choose(grid, operators, validation, max_drift)

    vectors = candidates[best or 0][0]
    options: dict[str, Any] = {"template_args": template_args, "seed": seed, "batch_tokens": batch_tokens}
    readers = fit_vectors(lm.model, concept, read=vectors.provenance.read, progress=progress, **options)
    tested = (
        []
        if best is None
        else [
            _on_test(name, evaluator, operators[best][name], seed)
            for name, evaluator in evaluators(vectors, "test").items()
        ]
    )
    settings = {"scorer": scorer.settings, "alpha": alpha, "max_drift": max_drift, "max_questions": max_questions}
    return LayerSearch(grid, pd.DataFrame(tested), replace(vectors, head_vectors=readers), settings)


def _rows(concept: Concept, split: str, most: int | None) -> dict[str, tuple[Row, ...]]:
    """Paired rows have both sides, and so serve both operators."""
    sides = {"ablated": "positive", "added": "negative"}
    own = concept.splits[split]
    return {name: first_rows([row for row in own if getattr(row, side)], most, split) for name, side in sides.items()}


def _choose(
    grid: pd.DataFrame, operators: list[Operators], evaluators: dict[str, Evaluator], max_drift: float
) -> int | None:
    """Fills in `drift` and `status`. The dear checks are made in order of merit, until a candidate passes."""
    works = (grid["ablated"] < 0) & (grid["added"] > 0)
    grid["drift"] = math.nan
    grid["status"] = np.select(
        [works, grid["added"] > 0], ["weaker", "ablating does not lower"], "adding does not raise"
    )
    for i in grid[works].sort_values("ablated", kind="stable").index:
        (drift,) = evaluators["ablated"].drifts([operators[i]["ablated"]])
        reports = (evaluator.texts([operators[i][name]])[0] for name, evaluator in evaluators.items())
        status = (
            "drifts"
            if drift > max_drift
            else "degraded"
            if any(r["excess"] > MAX_DEGRADED for r in reports)
            else "chosen"
        )
        grid.loc[i, ["drift", "status"]] = drift, status
        if status == "chosen":
            return i
    return None


def _on_test(name: str, evaluator: Evaluator, steering: Steering, seed: int) -> dict[str, Any]:
    before, after = (outcome.sound for outcome in evaluator.outcomes([(), steering]))
    counts = stats.resample_counts([row.stem for row in evaluator.task.rows], N_REPLICATES, seed)
    change = dict(zip(("change", "ci_low", "ci_high"), stats.mean_with_interval(after - before, counts), strict=True))
    return {"operator": name, "unsteered": np.nanmean(before), "score": np.nanmean(after), **change, "n": len(before)}

"""Choose the heads and the questions, and gather each head's units into a result."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from isv_lens.analyses.explain.config import N_INVERTED, ExplainOptions
from isv_lens.analyses.explain.metrics import MetricName, Sample
from isv_lens.analyses.explain.readers import check_readers
from isv_lens.analyses.explain.result import COLUMNS, ExplainSettings, Explanation
from isv_lens.analyses.explain.tracer import N_RANDOM, Tracer
from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.spoof.response import DEFAULT_ALPHAS, check_questions
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.vectors.activations import Activations
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.config import takes
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.progress import progress_bar
from isv_lens.core.sites import Site, SiteLike
from isv_lens.data import Concept, questions
from isv_lens.data.texts import first_questions
from isv_lens.models.adapter import Model, ModelAdapter
from isv_lens.scoring import Task
from isv_lens.scoring.evaluator import first_rows

_DIRECTION_ROWS = 64  # of each side in train, for the residual stream's direction
Heads = SiteLike | Iterable[SiteLike]


@takes(ExplainOptions, EngineOptions)
def explain(
    model: Model,
    vectors: Vectors,
    concept: Concept,
    heads: Heads | None = None,
    *,
    scores: SpoofScores | None = None,
    transfer: bool = False,
    **options: Any,
) -> Explanation:
    """Split each head's slope among the later heads and MLPs that read it, and cut the leading paths to check.

    The paths are chosen on validation questions, and cut on test questions.

    Args:
        heads: by default the most inverted of `scores`, and a regular one for contrast.
        scores: also give each head's verdict, and the defaults of `max_questions`, `downstream_auc` and `alpha`.
            Without them, those are all questions, the concept's threshold and 8.11.
    """
    explainer = Explainer(model, vectors, concept, scores, transfer, options)
    return explainer.explain(explainer.choose(heads))


class Explainer:
    """One model, concept and set of options. Making it runs no pass."""

    def __init__(
        self,
        model: Model,
        vectors: Vectors,
        concept: Concept,
        scores: SpoofScores | None,
        transfer: bool,
        options: dict[str, Any],
    ) -> None:
        self._engine, self._given = EngineOptions.take(options), ExplainOptions(**options)
        lm, given, source = ModelAdapter.of(model), self._given, vectors.provenance
        check_readers(lm)
        lm.check_owns(source, vectors.shape, transfer)
        if not isinstance(concept, Concept):
            raise InputError(f"Expected a concept, as load_concept gives; got {type(concept).__name__}.")
        if scores is not None:
            scores.check_vectors(vectors)
        scored = scores.settings if scores is not None else None
        rows, held_out = concept.validation[: given.max_questions], first_rows(concept.test, given.held_out, "test")
        if scored and given.max_questions is None:
            rows = first_questions(rows, scored.n_questions, source.setting)
        check_questions(questions(rows, source.setting))
        vectors.require_unseen(row.stem for row in held_out)
        usual_auc = scored.downstream_auc if scored else source.downstream_auc
        self.settings = ExplainSettings(
            model=lm.info,
            vectors=vectors.digest,
            n_rows=len(rows),
            downstream_auc=usual_auc if given.downstream_auc is None else given.downstream_auc,
            alpha=given.alpha or _standing_for(scored.alphas if scored and scored.alphas else DEFAULT_ALPHAS),
            seed=self._engine.seed,
            **given.model_dump(include={"paths", "held_out", "behaviour"}),
        )
        self._lm, self._vectors, self._scores = lm, vectors, scores
        self._samples: dict[MetricName, tuple[Sample, Sample]] = {}
        names: list[MetricName] = ["spoof", "behaviour"] if given.behaviour else ["spoof"]
        for name in names:
            choosing, checking = (Sample.of(Task(lm, part, source), name) for part in (rows, held_out))
            if choosing and not checking:
                raise DataError("The test rows lack answers, so behaviour cannot be checked. Give --no-behaviour.")
            if choosing and checking:
                self._samples[name] = choosing, checking
        sides = ([row for row in concept.train if getattr(row, side)] for side in ("positive", "negative"))
        train = list(dict.fromkeys(row for side in sides for row in side[:_DIRECTION_ROWS]))
        self._examples = Activations.of(lm, train, source, self._engine.batch_tokens)
        self._cache = self._engine.cache.within(
            model=lm.cache_key,
            explain=self.settings.model_dump(exclude={"model", "behaviour"}),
            rows=ascii([rows, held_out, train]),
            written=source.model_dump(include={"setting", "read", "template_args", "site"}),
        )

    def choose(self, heads: Heads | None) -> tuple[Site, ...]:
        """If no head is inverted, the one with the lowest score stands in."""
        if heads is not None:
            if self._given.top_k is not None:
                raise InputError("Give either heads or top_k.")
            return self._vectors.shape.heads(heads)
        if self._scores is None:
            raise InputError("Name the heads to explain, or give the scores from which the most inverted are taken.")
        if self._scores.settings.method == "sign":
            raise InputError("Signs alone do not show which heads are the most inverted. Name the heads to explain.")
        ranked = sorted((response for response in self._scores if response.downstream), key=lambda r: r.spoof)
        if not ranked:
            raise InputError("No scored head has a downstream head, so none is inverted. Name the heads to explain.")
        inverted, regular = ([r.head for r in ranked if r.verdict == verdict] for verdict in ("inverted", "regular"))
        return tuple(dict.fromkeys((inverted[: self._given.top_k or N_INVERTED] or [ranked[0].head]) + regular[-1:]))

    def describe_work(self, heads: Sequence[Site]) -> str:
        """Finished units are not run again."""
        todo = [name for _, name in self._cache.lacks(self._units(heads))]
        n_passes = 2 * (1 + self.settings.paths + N_RANDOM)

        def tokens(sample: Sample) -> str:
            return f"{sum(len(text.tokens) for text in sample.texts):,} tokens"

        work = [
            f"for {name}, {n} to {2 * n} backward passes over {tokens(choosing)} "
            f"and about {n * n_passes} steered passes over {tokens(checking)}"
            for name, (choosing, checking) in self._samples.items()
            if (n := todo.count(name))
        ]
        return "; ".join(work) or "no paths are left to measure"

    def explain(self, heads: Sequence[Site]) -> Explanation:
        units, values = self._units(heads), dict[Site, list[dict[str, Any]]]()
        with progress_bar("Explaining", len(units), self._engine.progress) as bar:
            measured = self._cache.map(self.tracer(max(heads).layer), Tracer.measure, units, lambda _: bar.update())
        for (head, _), value in zip(units, measured, strict=True):
            values.setdefault(head, []).append(value)
        frames = {
            name: pd.DataFrame(
                [head.columns | row for head in heads for value in values[head] for row in value.get(name, ())],
                columns=[*heads[0].columns, *columns],
            )
            for name, columns in COLUMNS.items()
        }
        scores = self._scores
        frames["writes"]["verdict"] = [scores[head].verdict if scores and head in scores else "" for head in heads]
        return Explanation(**frames, settings=self.settings, provenance=self._vectors.provenance)

    def tracer(self, last_layer: int) -> Tracer:
        shared = self._lm, self._vectors, self.settings, self._samples, self._examples
        return Tracer(*shared, last_layer, self._engine.batch_tokens)

    def _units(self, heads: Sequence[Site]) -> list[tuple[Site, str]]:
        return [(head, name) for head in sorted(heads) for name in (*self._samples, "profile")]


def _standing_for(alphas: Sequence[float]) -> float:
    """The a at which a cubic's slope from -a to a is its least-squares slope over a symmetric set of alphas."""
    squares = np.square(alphas)
    return float(f"{np.sqrt(np.average(squares, weights=squares)):.3g}")

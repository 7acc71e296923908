"""Spoof scores in a run."""

from typing import TYPE_CHECKING, Any

from isv_lens.analyses.operators.config import WithOperator
from isv_lens.analyses.options import METHODS, HeadChoice, Method, Questions, Thresholds
from isv_lens.analyses.vectors.config import Fit
from isv_lens.core.config import Numbers, option
from isv_lens.core.errors import InputError
from isv_lens.core.sites import Site, as_heads
from isv_lens.data import Row, questions

if TYPE_CHECKING:
    from isv_lens.analyses.spoof.result import SpoofScores
    from isv_lens.analyses.vectors.result import Vectors
    from isv_lens.run.job import Job


class OnHeads(Fit, HeadChoice, Thresholds, Questions):
    """An analysis that scores chosen heads, and so needs discriminative ones and enough questions."""

    def check(self, job: "Job") -> None:
        from isv_lens.analyses.spoof.response import check_questions

        if self.heads is not None:
            job.loader.grid(self.site).heads(as_heads(self.heads, self.site))
        super().check(job)
        check_questions(questions(self.validation(job), self.setting))
        if self.min_auc is not None:  # for the report's count of the sites that detect the concept
            job.note("thresholds", {"min_auc": self.min_auc})

    def thresholds(self, job: "Job") -> dict[str, float]:
        return self.aucs(job.concept, self.setting, job.loader.name)

    def validation(self, job: "Job") -> tuple[Row, ...]:
        """The rows that are steered on. The AUC uses them all."""
        return job.concept.validation[: self.most_questions(job.loader.on_cpu)]

    def choose_heads(self, job: "Job", vectors: "Vectors") -> tuple[Site, ...]:
        min_auc, downstream_auc = self.thresholds(job).values()
        vectors.readers.require_discriminative(downstream_auc)
        if self.heads is not None:
            return vectors.shape.heads(self.heads)
        vectors.require_discriminative(min_auc)
        return vectors.top(self.most_heads(job.loader.on_cpu), min_auc)


class Spoof(OnHeads, WithOperator):
    """Score heads by how steering them moves later heads, and list those that steer backwards."""

    name = "spoof"

    method: Method = option("fast", METHODS)
    alphas: Numbers | None = option(None, "Steering strengths, as in -4,-2,0,2,4.", shown="-10..10")
    stability: bool = option(True, "Check each head's sign under refits on resampled train rows.")
    extras: bool = option(True, "Also measure near_zero and behaviour. Without them, no head reverses.")

    def check(self, job: "Job") -> None:
        settings = self._settings(job)
        super().check(job)
        job.require("spoof", settings)

    def compute(self, job: "Job") -> "SpoofScores":
        vectors = self.fit(job)
        return self.score(job, vectors, self.choose_heads(job, vectors))

    def score(self, job: "Job", vectors: "Vectors", heads: tuple[Site, ...]) -> "SpoofScores":
        """The scores of `heads`. They join the run's table, unless that has other settings."""
        from isv_lens.analyses.spoof.response import RepresentationResponse
        from isv_lens.analyses.spoof.result import SpoofScores

        rows, least = self.validation(job), self.thresholds(job)["downstream_auc"]
        options: dict[str, Any] = job.engine_options | {"alphas": self._alphas(), "transfer": job.options.transfer}
        joins = not (job.recorded("spoof") and job.folder.differences("spoof", self._settings(job)))
        earlier = job.stored(SpoofScores) if joins else None
        every = sorted({*heads, *(earlier.heads if earlier else ())})
        through = self.through(job, vectors, every)
        response = RepresentationResponse(job.model, vectors, rows, least, through=through, **options)
        job.say(
            f"Scoring {len(every)} {vectors.shape.noun}s on {response.settings(self.method).n_questions} questions, "
            f"each read in the later ones of {len(vectors.readers.discriminative(least))} heads with AUC >= {least:g}",
            f"Work: {response.describe_work(every, self.method, self.stability, self.extras)}",
        )
        scores = response.spoof_scores(every, self.method, stability=self.stability, extras=self.extras)
        if joins:
            job.note("spoof", self._settings(job))
            job.keep(scores)
        return response.collect([scores[head] for head in heads], self.method)

    def _settings(self, job: "Job") -> dict[str, Any]:
        from isv_lens.analyses.spoof.response import operator_method

        adds = self.operator == "add"
        if self.alphas is not None and self.method == "gradient":
            raise InputError("The gradient method is the limit of small alpha, and takes no alphas.")
        return {
            "operator": self.operator,
            "method": self.method if adds else operator_method(self.method),
            "stability": self.stability and adds,
            "extras": self.extras and adds,
            "alphas": [] if self.method == "gradient" else self._alphas(),
            "n_questions": len(questions(self.validation(job), self.setting)),
            "downstream_auc": self.thresholds(job)["downstream_auc"],
        }

    def _alphas(self) -> list[float]:
        from isv_lens.analyses.spoof.response import DEFAULT_ALPHAS, check_alphas

        return check_alphas(DEFAULT_ALPHAS if self.alphas is None else self.alphas).tolist()

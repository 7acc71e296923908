"""The settings of an explanation, and explaining in a run."""

from typing import TYPE_CHECKING, Any

from isv_lens.analyses.options import Questions
from isv_lens.analyses.spoof.config import OnHeads, Spoof
from isv_lens.core.config import option

if TYPE_CHECKING:
    from isv_lens.analyses.explain.result import Explanation
    from isv_lens.run.job import Job

N_INVERTED = 3


class ExplainOptions(Questions):
    max_questions: int | None = option(
        None, "Split the slope on this many questions.", "Concept", shown="as for the spoof scores", ge=1
    )
    downstream_auc: float | None = option(
        None, "The AUC of a later head that the score reads.", "Heads", shown="as for the spoof scores", ge=0, le=1
    )
    top_k: int | None = option(
        None, "Without heads: this many of the most inverted, and a regular one.", "Heads", shown=f"{N_INVERTED}", ge=1
    )
    paths: int = option(5, "How many leading paths are cut.", ge=1)
    alpha: float | None = option(
        None,
        "Paths are cut at this strength and its negative.",
        shown="8.11, which stands for -10..10",
        gt=0,
        allow_inf_nan=False,
    )
    held_out: int = option(16, "Cut them on this many test questions.", ge=4)
    behaviour: bool = option(True, "Also explain the slope of the answers' likelihood margin.")


class Explain(ExplainOptions, OnHeads):
    """Find the later heads and MLPs through which a head steers, and cut those paths to check."""

    name = "explain"

    def check(self, job: "Job") -> None:
        super().check(job)
        job.test_rows(self.held_out)

    def compute(self, job: "Job") -> "Explanation":
        from isv_lens.analyses.explain.compute import Explainer
        from isv_lens.analyses.explain.readers import check_readers
        from isv_lens.analyses.explain.result import Explanation
        from isv_lens.analyses.spoof.result import SpoofScores
        from isv_lens.models.adapter import ModelAdapter

        check_readers(ModelAdapter.of(job.model))  # before any head is scored
        vectors, scores = self.fit(job), job.stored(SpoofScores)
        if scores is not None and scores.settings.operator != "add":
            scores = None
        options: dict[str, Any] = self.model_dump(include=set(ExplainOptions.model_fields))
        if scores is None:
            options["max_questions"] = len(self.validation(job))
        elif self.max_questions is None:  # an earlier call may have come before the scores
            options["max_questions"] = job.recorded("explain").get("n_rows")
        if scores is None or self.min_auc is not None:
            options["downstream_auc"] = self.thresholds(job)["downstream_auc"]
        if scores is None and self.heads is None:
            spoof = Spoof.of(self, top_k=None)
            scores = spoof.score(job, vectors, spoof.choose_heads(job, vectors))
        options |= job.engine_options
        explainer = Explainer(job.model, vectors, job.concept, scores, job.options.transfer, options)
        job.require("explain", explainer.settings.model_dump(exclude={"model"}))
        heads, earlier = explainer.choose(self.heads), job.stored(Explanation)
        every = list(dict.fromkeys([*(earlier.heads if earlier else ()), *heads]))
        job.say(f"Explaining {', '.join(map(str, heads))}", f"Work: {explainer.describe_work(every)}")
        job.keep(explainer.explain(every))
        return explainer.explain(heads)

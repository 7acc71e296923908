"""The choice of an operator in a run."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from isv_lens.analyses.vectors.config import Fit
from isv_lens.core.cache import call
from isv_lens.core.config import option

if TYPE_CHECKING:
    from isv_lens.analyses.vectors.result import Vectors
    from isv_lens.core.conditions import Condition
    from isv_lens.hooks import Bundle
    from isv_lens.run.job import Job
    from isv_lens.run.run import Run


class WithOperator(Fit):
    """An analysis that sweeps alpha at single sites."""

    operator: Literal["add", "affine", "kernel", "conditional"] = option(
        "add", "What alpha is the strength of. Under all but add, each spoof score is exact.", "Heads"
    )

    def default_folder(self, run: "Run") -> tuple[str, ...]:
        *above, last = super().default_folder(run)
        return *above, last if self.operator == "add" else f"{last}-{self.operator}"

    def through(self, job: "Job", vectors: "Vectors", sites: Sequence[Any]) -> "Bundle | None":
        from isv_lens.hooks import affine, steer

        match self.operator:
            case "affine":
                return affine(vectors, sites)
            case "kernel":
                return kernel_in(job, vectors, sites)
            case "conditional":
                return steer(vectors, sites).when(condition_in(job, self.setting))
        return None


def kernel_in(job: "Job", vectors: "Vectors", sites: Sequence[Any]) -> "Bundle":
    from isv_lens.analyses.operators.kernel import fit_kernel

    options = {name: getattr(job.options, name) for name in ("transfer", "batch_tokens")}
    return call(job.loader.workers, partial(fit_kernel, job.model, vectors, job.concept, sites, **options))


def condition_in(job: "Job", setting: Any) -> "Condition":
    """The concept's questions against unrelated ones."""
    from isv_lens.analyses.operators.condition import fit_condition

    options = {name: getattr(job.options, name) for name in ("template_args", "seed", "batch_tokens")}
    condition = call(job.loader.workers, partial(fit_condition, job.model, job.concept, setting=setting, **options))
    job.say(repr(condition))
    return condition

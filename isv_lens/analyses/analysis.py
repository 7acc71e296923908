"""What an analysis is: a config that can run itself. Each is a method of `Run`, and each built-in one a command."""

from typing import TYPE_CHECKING, Any, ClassVar

from isv_lens.core.config import Config, option
from isv_lens.core.registry import register

if TYPE_CHECKING:
    from isv_lens.core.result import Result
    from isv_lens.run.job import Job
    from isv_lens.run.run import Run

ANALYSES: dict[str, type["Analysis"]] = {}


class Analysis(Config):
    """Subclass it with a `name`, its options as fields, and `compute`. Its docstring is its help."""

    name: ClassVar[str]
    needs_model: ClassVar[bool] = True  # otherwise the run's `model` may name something else, such as a file

    replace: bool = option(
        False,
        "Replace this command's table from other settings. Finished units are reused.",
        "Output",
        flag="--replace",
    )

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            register(ANALYSES, cls)

    def check(self, job: "Job") -> None:
        """Refuse what can be refused before the weights load, and `job.require` all that the result depends on."""
        job.require("vectors", {"data_hash": job.concept.digest})
        job.require(self.name, self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"replace", "vectors", "feature"})

    def preview(self, job: "Job") -> str | None:
        """For a dry run: what is said in place of the work."""
        return None

    def compute(self, job: "Job") -> "Result":
        """Work that goes through `job.map`, or a function given `job.engine_options`, resumes and uses the workers."""
        raise NotImplementedError

    def default_folder(self, run: "Run") -> tuple[str, ...]:
        """The names below `runs/` where a command writes without --out."""
        return run.loader.short_name, run.concept.name, self.name

    def default_figures(self) -> Any:
        """The format in which a command writes its figures as files without --figures."""
        return None

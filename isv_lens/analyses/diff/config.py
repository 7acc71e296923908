"""A diff's settings, and diffing in a run."""

import os
from typing import TYPE_CHECKING, Any, Literal

from isv_lens.analyses.analysis import Analysis
from isv_lens.analyses.options import HeadChoice, Questions, Thresholds
from isv_lens.core.config import Config, option
from isv_lens.core.errors import InputError
from isv_lens.data import Setting, read_lines

if TYPE_CHECKING:
    from isv_lens.analyses.diff.result import Diff
    from isv_lens.run.job import Job
    from isv_lens.run.loader import Loader
    from isv_lens.run.run import Run

OTHER_PANEL = "The other model"


class HeadOptions(HeadChoice, Questions, Thresholds):
    """How two checkpoints' heads are compared. With the gradient, every head is scored by default."""

    # Not "sign": a flip and a change are judged by the scores' sizes.
    method: Literal["exact", "fast", "gradient"] = option("gradient", "As for spoof.")
    setting: Setting = option("open-ended", "Read each answer's text, or show both and read the letter.", "Concept")
    read: Literal["last", "mean"] = option("last", "Read an answer's last token, or the mean of all.", "Concept")


class CompareOptions(HeadOptions):
    texts: Any = option(None, "Compare layers on these; a file has one a line.", shown="the concept's", metavar="FILE")
    max_samples: int | None = option(None, "The most tokens to compare.", shown="8,192, more for wide models", ge=1)
    compare_heads: bool | None = option(
        None, "Also compare each head.", shown="within one architecture", flag="--compare-heads/--layers-only"
    )


class DiffOptions(CompareOptions):
    """What `diff` takes as keywords."""

    template_args: dict[str, Any] | None = option(None, "For both chat templates.")
    seed: int = option(0, "For the order of the texts, and for the chance levels.", ge=0)
    batch_tokens: int | None = option(None, "The most tokens in one pass.", ge=1)
    progress: bool = option(True, "Show the time left.")


class OtherModel(Config):
    other: Any = option(..., "As --model. Its depth, width and tokenizer may differ.", OTHER_PANEL)
    other_revision: str | None = option(None, "As --revision.", OTHER_PANEL)
    other_adapter: Any = option(None, "As --adapter.", OTHER_PANEL)
    other_quantize: Literal["8bit", "4bit"] | None = option(None, "As --quantize.", OTHER_PANEL)

    def other_loader(self, loader: "Loader") -> "Loader":
        own = {name: getattr(self, f"other_{name}") for name in ("revision", "adapter", "quantize")}
        return loader.beside(model=self.other, **own)


class DiffModels(Analysis, OtherModel, CompareOptions):
    """Compare two models by layer and, for two checkpoints of one architecture, list the heads that flipped."""

    name = "diff"

    def default_folder(self, run: "Run") -> tuple[str, ...]:
        return (
            f"{run.loader.short_name}-vs-{self.other_loader(run.loader).short_name}",
            run.concept.name,
            self.setting,
        )

    def default_figures(self) -> Any:
        return "html"

    def check(self, job: "Job") -> None:
        if job.options.transfer:
            raise InputError("diff fits each model's own head vectors, and takes no --transfer.")
        job.require("vectors", {"data_hash": job.concept.digest})

    def compute(self, job: "Job") -> "Diff":
        from isv_lens.analyses.diff.candidate import Candidate
        from isv_lens.analyses.diff.compute import plan_diff

        texts = read_lines(self.texts) if isinstance(self.texts, str | os.PathLike) else self.texts
        shared = {name: getattr(job.options, name) for name in ("template_args", "seed", "batch_tokens", "progress")}
        models = [Candidate.of_loader(loader) for loader in (job.loader, self.other_loader(job.loader))]
        comparison = plan_diff(models, job.concept, DiffOptions.of(self, texts=texts, **shared))
        settings, heads = comparison.settings, comparison.settings.heads
        record = settings.model_dump(exclude={"versions", "heads"}) | {"compare_heads": bool(heads)}
        job.require("diff", record | (heads.model_dump() if heads else {}))
        job.say(
            f"Layers: {settings.n_samples:,} tokens, in {comparison.disk_bytes / 1e9:.1f} GB of temporary files",
            f"Heads: on {job.concept.name}, {self.setting}, {self.method}" if heads else "Heads: not compared",
        )
        sections = "model", "diff other"
        workers = job.loader.start_workers(None)
        return comparison.run(job.folder.store, workers, lambda side, info: job.require_model(sections[side], info))

"""The layer search's settings, and the search in a run."""

from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from isv_lens.analyses.analysis import Analysis
from isv_lens.analyses.options import ScorerOptions
from isv_lens.core.config import Config, Integers, option
from isv_lens.core.sites import as_heads

if TYPE_CHECKING:
    from isv_lens.analyses.layers.result import LayerSearch
    from isv_lens.run.job import Job


class LayerOptions(Config):
    positions: Integers = option(
        (-1,), "Negative indices from a text's end. For labelled prompts, those are the template's closing tokens."
    )
    layers: Integers | None = option(None, "As in 12..20.", shown="the first four fifths")
    alpha: float = option(1.0, "The strength at which a direction is added.", gt=0)
    max_drift: float = option(0.1, "The most that ablating may move unrelated prompts, in nats a token.", gt=0)
    max_questions: int | None = option(32, "The most rows for each operator, on validation and on test.", ge=1)

    @field_validator("layers", mode="before")
    @classmethod
    def _numbered(cls, layers: Any) -> Any:
        layers = list(layers) if type(layers) is tuple else layers  # two numbers are no head here
        return layers if isinstance(layers, str | None) else [site.layer for site in as_heads(layers, "resid")]

    @field_validator("positions")
    @classmethod
    def _negative(cls, positions: tuple[int, ...]) -> tuple[int, ...]:
        if not positions or max(positions) >= 0:
            raise ValueError("must be negative indices, such as -1,-2")
        return tuple(dict.fromkeys(positions))


class Layers(Analysis, LayerOptions, ScorerOptions):
    """Search layers and positions for one residual-stream direction, such as the refusal vector."""

    name = "layers"

    def check(self, job: "Job") -> None:
        job.require("vectors", {"data_hash": job.concept.digest})

    def compute(self, job: "Job") -> "LayerSearch":
        from isv_lens.analyses.layers.compute import search_layers

        options = self.model_dump(include=set(LayerOptions.model_fields))
        options |= {"template_args": job.options.template_args, "seed": job.options.seed}
        n_directions = len(self.positions) * len(self.layers or range(job.loader.grid("resid").n_layers))
        n_rows = len(job.concept.validation[: self.max_questions]) + len(job.test_rows(self.max_questions))
        scorer = self.build_scorer(job, 2 * (n_directions + 1) * n_rows)
        job.require("layers", options | {"scorer": scorer.settings})
        job.say(f"Trying up to {n_directions} directions, added and ablated, with the {scorer.settings['name']} scorer")
        return search_layers(job.model, job.concept, scorer, **options | job.engine_options)

"""Fitting vectors in a run. Each analysis that needs them builds on this."""

import re
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import field_validator, model_validator

from isv_lens.analyses.analysis import Analysis
from isv_lens.core.cache import call
from isv_lens.core.config import Config, option
from isv_lens.core.errors import InputError
from isv_lens.core.progress import say
from isv_lens.core.sites import Kind
from isv_lens.data import Setting, examples
from isv_lens.data.confounds import confound_warnings

if TYPE_CHECKING:
    from isv_lens.analyses.features.steering import GivenFeature
    from isv_lens.analyses.vectors.result import Vectors
    from isv_lens.core.result import Result
    from isv_lens.run.job import Job
    from isv_lens.run.run import Run


class ReadOptions(Config):
    setting: Setting = option("open-ended", "Read each answer's text, or show both and read the letter.", "Concept")
    read: Literal["last", "mean"] | int = option(
        "last", "Read an answer's last token, the mean of all, or a negative index from the end.", "Concept"
    )

    @field_validator("read", mode="before")
    @classmethod
    def _position(cls, read: Any) -> Any:
        if not re.fullmatch(r"last|mean|-[1-9][0-9]{0,5}", str(read)):
            raise ValueError("takes last, mean or a negative index")
        return read


class FitOptions(ReadOptions):
    site: Kind = option("head", "What is steered: heads, MLP outputs or the residual stream.", "Heads")
    direction: Literal["mean", "logistic", "pca", "random"] = option("mean", "How each vector is found.", "Heads")
    vectors: Any = option(None, "Use these saved vectors instead of fitting.", "Concept", metavar="FILE")
    feature: Any = option(
        None, "Steer along feature N of a `features` run, in its layer.", "Heads", metavar="DIR:N[:change]"
    )

    @model_validator(mode="before")
    @classmethod
    def _feature_site(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("feature") is None:
            return given
        if given.get("site", "resid") != "resid" or given.get("direction", "mean") != "mean" or given.get("vectors"):
            raise InputError(
                "A feature is a direction in the residual stream: give no --site, --direction or --vectors."
            )
        one_site = {"ks": (1,)} if "ks" in cls.model_fields and given.get("ks") is None else {}
        return given | {"site": "resid"} | one_site


class Fit(Analysis, FitOptions):
    """Fit a steering vector at every site, and rank the sites by how well they detect the concept."""

    name = "fit"

    def default_folder(self, run: "Run") -> tuple[str, ...]:
        parts = (part for part in (self.setting, self.site, self.direction) if part not in ("head", "mean"))
        feature = [f"feature-{given.number}-{given.digest[:6]}"] if (given := self.given_feature) else []
        return run.loader.short_name, run.concept.name, "-".join([*parts, *feature])

    def check(self, job: "Job") -> None:
        from isv_lens.models.chat import with_defaults

        concept, given = job.concept, self.given_vectors
        if given and self.direction != "mean":
            raise InputError("Give either --vectors or --direction.")
        if job.options.transfer and not given:
            raise InputError("--transfer applies saved vectors to this model: name them with --vectors.")
        for rows in (concept.train, concept.validation):
            examples(rows, self.setting)
        shared: dict[str, Any] = {"setting": self.setting, "site": self.site, "read": self.read}
        shared |= {"template_args": with_defaults(job.options.template_args)}
        if given:
            _check_given(given, job, shared)
        source = {"direction": given.provenance.direction if given else self.direction, "given": given and given.digest}
        if self.given_feature:
            source = {"direction": "given", "given": self.given_feature.digest}
        job.require("vectors", {"data_hash": concept.digest, **shared, **source, "seed": job.options.seed})
        # In the choice setting the answers are balanced letters.
        confounds = [] if self.setting == "choice" else confound_warnings(concept.train + concept.validation)
        job.note("concept", {"name": concept.name, "credit": concept.credit, "confounds": confounds})
        sizes = f"{len(concept.train)} train and {len(concept.validation)} validation rows"
        job.say(f"Concept: {concept.name}, {self.setting}; {sizes}")
        say(*(f"Warning: {line}" for line in confounds))  # also with --no-progress

    def compute(self, job: "Job") -> "Result":
        return self.fit(job)

    def fit(self, job: "Job") -> "Vectors":
        """The run's own vectors, the given ones, or a new fit, which is saved at once so that it is made only once."""
        from isv_lens.analyses.vectors.fit import fit_vectors
        from isv_lens.analyses.vectors.result import Vectors

        lm, stored = job.lm, job.stored(Vectors)
        options = {name: getattr(job.options, name) for name in ("template_args", "seed", "batch_tokens", "progress")}
        options |= {name: getattr(self, name) for name in ("setting", "site", "direction", "read")}
        new = partial(fit_vectors, lm.model, job.concept, **options)
        if self.given_feature:
            new = partial(self.given_feature.on(lm).fit, lm.model, job.concept, **options)
        vectors = stored or self.given_vectors or call(job.loader.workers, new)
        lm.check_owns(vectors.provenance, vectors.shape, job.options.transfer)
        if stored is None:
            job.keep_at_once(vectors, ["model", "vectors", "concept"])
        say(*(f"Warning: {line}" for line in vectors.too_easy()))
        return vectors

    @cached_property
    def given_feature(self) -> "GivenFeature | None":
        if self.feature is None:
            return None
        from isv_lens.analyses.features.steering import GivenFeature

        return GivenFeature.of(self.feature)

    @cached_property
    def given_vectors(self) -> "Vectors | None":
        from isv_lens.analyses.vectors.result import Vectors

        return self.vectors if isinstance(self.vectors, Vectors | None) else Vectors.load(self.vectors)


def _check_given(given: "Vectors", job: "Job", shared: dict[str, Any]) -> None:
    source = given.provenance
    if source.data_hash != job.concept.digest:
        fitted = f"The given vectors were fitted on other data, named {source.concept}"
        if not job.options.names_concept:
            raise InputError(f"{fitted}. Name the concept whose questions are to be asked, with --concept.")
        job.say(f"Note: {fitted}. Their AUCs come from there, and only the questions from {job.concept.name}.")
    for name, value in shared.items():
        if getattr(source, name) != value:
            raise InputError(f"The given vectors were fitted with {name} {getattr(source, name)}; give the same here.")

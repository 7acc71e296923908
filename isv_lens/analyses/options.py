"""Groups of options that several analyses share."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from isv_lens.core.cache import HERE, Cache
from isv_lens.core.config import Config, UserPath, option
from isv_lens.core.errors import InputError

if TYPE_CHECKING:
    from isv_lens.data import Concept
    from isv_lens.run.job import Job
    from isv_lens.scoring import Scorer
    from isv_lens.scoring.judge import Judge

Method = Literal["exact", "fast", "sign", "gradient"]
METHODS = (
    "exact: every alpha and question. fast: the same slope from as few alphas and questions as settle it. "
    "sign: stops once the sign is sure, so the size is rough. "
    "gradient: all heads at once, in the limit of small alpha."
)
SCORERS = (
    "On generated text: text, a probe fitted on the concept's answers; regex:PATTERN; classifier:MODEL:LABEL; "
    "or judge, an LLM. likelihood: of the positive answer against the negative. choice: of the concept's letter."
)
Sites = Annotated[Any, BeforeValidator(lambda sites: list(sites) if isinstance(sites, Iterator) else sites)]


class EngineOptions(Config):
    """How a long function runs."""

    seed: int = option(0, "For all that is drawn at random.", ge=0)
    batch_tokens: int | None = option(None, "The most tokens in one pass.", ge=1)
    progress: bool = option(True, "Show the time left.")
    memo: Any = option(None, "A dict that keeps finished units; a later call with it does not repeat them.")
    workers: Any = option(HERE, "From `ray_workers`.")

    @cached_property
    def cache(self) -> Cache:
        return Cache.of(self.memo, self.workers)

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in EngineOptions.model_fields}


class Thresholds(Config):
    min_auc: float | None = option(None, "The AUC of a discriminative head.", "Heads", shown="usually 0.85", ge=0, le=1)
    downstream_auc: float | None = option(None, "The same, for later heads.", "Heads", shown="--min-auc", ge=0, le=1)

    def aucs(self, concept: "Concept", setting: Any, model_name: str) -> dict[str, float]:
        """Both thresholds, with the concept's own where none was given."""
        downstream = self.downstream_auc, self.min_auc, concept.downstream_auc(setting, model_name)
        return {
            "min_auc": concept.min_auc(setting) if self.min_auc is None else self.min_auc,
            "downstream_auc": next(auc for auc in downstream if auc is not None),
        }


class Questions(Config):
    max_questions: int | None = option(
        None, "Steer on this many questions.", "Concept", shown="all on a GPU, 64 on a CPU", ge=1
    )

    def most_questions(self, on_cpu: bool) -> int | None:
        return self.max_questions or (64 if on_cpu else None)


class HeadChoice(Config):
    heads: Sites = option(
        None, "As layer.head, counting from 0; for other sites, layers.", "Heads", metavar="12.3,14.0"
    )
    top_k: int | None = option(None, "The most discriminative heads.", "Heads", shown="128 on a GPU, 16 on a CPU", ge=1)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.heads is not None and self.top_k is not None:
            raise InputError("Give either heads or top_k (--heads, --top-k).")
        return self

    def most_heads(self, on_cpu: bool) -> int:
        return self.top_k or (16 if on_cpu else 128)


class JudgeOptions(Config):
    """The key is none of these, since a command line is seen and logged."""

    judge_model: str | None = option(None, "The model that grades.", "Judge", shown="gpt-5.4-mini")
    judge_url: str | None = option(
        None, "A compatible endpoint, with any key in ISV_LENS_JUDGE_KEY.", "Judge", shown="OpenAI, OPENAI_API_KEY"
    )
    rubric: Any = option(None, "A named concept, or a TOML file.", "Judge", shown="the concept's")
    max_calls: int | None = option(None, "Stop after this many, with all grades kept.", "Judge", shown="10000", ge=1)
    judge_concurrency: int | None = option(None, "The most calls at once.", "Judge", shown="8", ge=1)
    judge_cache: UserPath | None = option(None, "The folder of grades.", "Judge", shown="in the user's cache")
    judge_tokens: int | None = option(None, "The longest judged answer, with its thinking.", "Judge", shown="128", ge=1)

    def judge(self, concept: "Concept", log: Path | None = None) -> "Judge":
        from isv_lens.scoring.judge import Judge

        if (rubric := self.rubric or concept.known_as) is None:
            raise InputError(f"The judge has no rubric for {concept.name!r}. Give --rubric a TOML file or a concept.")
        names = {"judge_url": "base_url", "judge_tokens": "max_new_tokens"}
        given = {names.get(name, name.removeprefix("judge_")): v for name, v in self.changed(JudgeOptions).items()}
        return Judge(rubric, log=log, **{name: value for name, value in given.items() if name != "rubric"})


class ScorerOptions(JudgeOptions):
    scorer: Any = option("likelihood", SCORERS, metavar="NAME")
    openings: tuple[str, ...] = option(
        (),
        "Instead, score the chance that an answer starts so. Repeat it for several.",
        flag="--opening",
        metavar="TEXT",
        repeated=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("scorer") != "choice":
            return given
        if given.get("setting", "choice") != "choice" or "setting" not in cls.model_fields:
            raise InputError("The choice scorer needs the choice setting.")
        return given | {"setting": "choice"}

    def build_scorer(self, job: "Job", most_calls: int) -> "Scorer":
        """A judge is tried here, before the model loads."""
        from isv_lens.scoring import as_scorer
        from isv_lens.scoring.openings import Openings

        if self.openings and "scorer" in self.model_fields_set:
            raise InputError("Give either a scorer or openings (--scorer, --opening).")
        if self.scorer != "judge":
            if self.changed(JudgeOptions):
                raise InputError("The judge's options need --scorer judge.")
            scorer = Openings(self.openings) if self.openings else as_scorer(self.scorer, job.concept)
            if self.scorer == "text":
                job.say(f"Text scorer: it tells validation answers apart with an AUC of {scorer.settings['auc']:.2f}")
            return scorer
        judge = self.judge(job.concept, job.folder.path and job.folder.path / "grades.jsonl")
        job.say(
            f"Judge: at most {most_calls + 1:,} calls to {judge.settings['model']}, fewer with early stops and cached "
            f"grades; it stops at {judge.max_calls:,}"
        )
        judge.check()
        return judge

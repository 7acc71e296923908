"""The ITI search's settings, and the search in a run."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from isv_lens.analyses.options import METHODS, Method, ScorerOptions, Thresholds
from isv_lens.analyses.spoof.config import OnHeads, Spoof
from isv_lens.analyses.vectors.config import Fit
from isv_lens.core.cache import call, digest
from isv_lens.core.config import Config, Integers, Numbers, option
from isv_lens.core.errors import InputError
from isv_lens.core.sites import Shape
from isv_lens.data.quiz import load_quiz

if TYPE_CHECKING:
    from isv_lens.analyses.steering.result import ItiSearch
    from isv_lens.run.job import Job

Goal = Literal["promote", "suppress"]
Learned = Literal["coefficients", "vectors"]

PAPER_KS = (8, 16, 32, 64, 96, 128)
PAPER_ALPHAS = (0.25, 0.5, 0.75, *range(1, 11), 12.5, 15, 17.5, 20, 25, 30)
VALIDATION_QUESTIONS = 200
N_RANDOM_FLIPS = 3
SCALES = (0.5, 0.75, 1.0)  # of optimised steering, searched like any alpha; none exceeds its bound on drift


class LimitOptions(Config):
    rule: Literal["damage", "paper"] = option(
        "damage",
        "damage: a choice must keep to both limits. paper: only to --max-degraded, on 24 questions.",
        "Damage",
    )
    min_capability: float = option(0.9, "The least share of right answers that must survive.", "Damage", ge=0, le=1)
    max_degraded: float = option(0.05, "The most share of loops and garble that may be added.", "Damage", ge=0, le=1)


class SearchOptions(LimitOptions):
    quiz: Any = option(None, "Your own questions for capability, with answers.", "Damage", metavar="FILE")
    ks: Integers | None = option(None, "Numbers of heads, as in 16,32.", shown="the paper's")
    alphas: Numbers | None = option(None, "Strengths, as in 0.5,1. To suppress, their negatives.", shown="the paper's")
    scaling: Literal["raw", "sigma"] = option("raw", "sigma: in deviations, as the original ITI does.")
    optimise: Learned | None = option(None, "Add a method that learns these on train, from ITI-RRF's choice.")
    max_questions: int | None = option(VALIDATION_QUESTIONS, "The most validation questions.", "Concept", ge=1)
    max_test_questions: int | None = option(
        None, "The most test questions.", "Concept", shown="all on a GPU, 200 on a CPU", ge=1
    )

    def grid(self, shape: Shape) -> tuple[tuple[int, ...], tuple[float, ...]]:
        n_heads = shape.n_layers * shape.n_heads
        ks = sorted({min(k, n_heads) for k in PAPER_KS} if self.ks is None else set(self.ks))
        alphas = sorted(set(PAPER_ALPHAS if self.alphas is None else self.alphas))
        if not ks or not all(1 <= k <= n_heads for k in ks):
            raise InputError(f"ks must be whole numbers from 1 to {n_heads}, the model's number of heads; got {ks}.")
        if not alphas or not all(0 < alpha < math.inf for alpha in alphas):
            raise InputError(f"alphas must be positive: suppressing tries their negatives. Got {alphas}.")
        return tuple(ks), tuple(map(float, alphas))


class Iti(Fit, SearchOptions, Thresholds, ScorerOptions):
    """Search k and alpha for ITI and for ITI-RRF, compare them on test, and save the chosen bundles."""

    name = "iti"

    goal: Literal["promote", "suppress", "both"] = option("both", "What to search for.")
    ranking: Literal["auc", "probe"] = option("auc", "probe: by accuracy, as the original ITI does.")
    method: Method = option("fast", f"For the spoof scores. {METHODS}")
    stability: bool | None = option(None, "As for spoof.", shown="as the run has it, or on")

    @property
    def goals(self) -> tuple[Goal, ...]:
        return ("promote", "suppress") if self.goal == "both" else (self.goal,)

    def most_scorings(self, shape: Shape) -> tuple[int, int]:
        """The most steerings that are scored on validation, and on test."""
        (ks, alphas), learned = self.grid(shape), bool(self.optimise)
        per_goal = 2 * len(ks) * len(alphas) + learned * len(SCALES), 2 + N_RANDOM_FLIPS + learned
        return len(self.goals) * per_goal[0] + 1, len(self.goals) * per_goal[1] + 1

    def check(self, job: "Job") -> None:
        self.grid(job.loader.grid(self.site))
        OnHeads.check(self._spoof(job), job)

    def compute(self, job: "Job") -> "ItiSearch":
        from isv_lens.analyses.steering.optimise import check_trainable
        from isv_lens.analyses.steering.probes import probe_accuracy
        from isv_lens.analyses.steering.search import search_iti

        spoof, shape = self._spoof(job), job.loader.grid(self.site)
        (ks, alphas), (on_validation, on_test) = self.grid(shape), self.most_scorings(shape)
        n_validation = len(job.concept.validation[: self.max_questions])
        n_test = len(job.test_rows(self.max_test_questions or (VALIDATION_QUESTIONS if job.loader.on_cpu else None)))
        options: dict[str, Any] = {"ks": ks, "alphas": alphas, "goals": self.goals, "scaling": self.scaling}
        options |= {"max_questions": n_validation, "max_test_questions": n_test}
        # It only adds a method, so it may join a finished search, and then stays.
        if optimise := self.optimise or job.recorded("iti").get("optimise"):
            check_trainable(job.concept.train)
            options["optimise"] = optimise
        options |= self.model_dump(include=set(LimitOptions.model_fields))
        if "rule" not in self.model_fields_set:  # a search that began by the paper's rule carries on by it
            options["rule"] = job.recorded("iti").get("rule", self.rule)
        quiz = {"quiz_hash": digest(load_quiz(self.quiz))}
        scorer = self.build_scorer(job, on_validation * n_validation + on_test * n_test)
        flips = {"method": self.method, "downstream_auc": spoof.thresholds(job)["downstream_auc"]}
        job.require("iti", options | flips | quiz | {"scorer": scorer.settings, "ranking": self.ranking})

        vectors = self.fit(job)
        probes = partial(probe_accuracy, job.model, vectors, job.concept, batch_tokens=job.options.batch_tokens)
        by = call(job.loader.workers, probes) if self.ranking == "probe" else None
        job.say(
            f"Searching up to {on_validation - 1} cells on {n_validation} questions with the "
            f"{scorer.settings['name']} scorer; testing on {n_test}"
        )
        options |= job.engine_options | {"ranking": by, "quiz": self.quiz, "transfer": job.options.transfer}
        return search_iti(job.model, vectors, job.concept, partial(spoof.score, job, vectors), scorer, **options)

    def _spoof(self, job: "Job") -> Spoof:
        """The scores that ITI-RRF flips by are the run's own, with or without their stability."""
        stability = job.recorded("spoof").get("stability", True) if self.stability is None else self.stability
        return Spoof.of(self, alphas=None, stability=stability)

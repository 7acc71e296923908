"""The settings of a search for steering, and the ITI search in a run."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from isv_lens.analyses.options import METHODS, SCORERS, Method, ScorerOptions, Thresholds
from isv_lens.analyses.spoof.config import OnHeads, Spoof
from isv_lens.analyses.vectors.config import Fit
from isv_lens.core.cache import call, digest
from isv_lens.core.config import Config, Integers, Numbers, option
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.sites import Shape, Site
from isv_lens.data.quiz import load_quiz, quiz_halves
from isv_lens.data.texts import first_questions

if TYPE_CHECKING:
    from isv_lens.analyses.spoof.result import SpoofScores
    from isv_lens.analyses.steering.result import ItiSearch
    from isv_lens.analyses.vectors.result import Vectors
    from isv_lens.core.result import Result
    from isv_lens.run.job import Job
    from isv_lens.scoring import Scorer

Goal = Literal["promote", "suppress"]
Learned = Literal["coefficients", "vectors"]

PAPER_KS = (8, 16, 32, 64, 96, 128)
PAPER_ALPHAS = (0.25, 0.5, 0.75, *range(1, 11), 12.5, 15, 17.5, 20, 25, 30)
VALIDATION_QUESTIONS = 200
# Small models bear little steering, so these start lower than the paper's. Fifteen take four probes to bisect.
CPU_KS, CPU_ALPHAS = (16, 48), (0.12, 0.18, 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 5.6, 8, 11, 16)
CPU_QUESTIONS = 48
N_RANDOM_FLIPS = 3
N_STEPS = 30  # of optimising
SCALES = (0.5, 0.75, 1.0)  # of optimised steering by the paper's rule, where only its drift bounds it
WIDER_SCALES = (0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8)


def check_goals(goals: Any) -> tuple[Goal, ...]:
    distinct: tuple[Any, ...] = (goals,) if isinstance(goals, str) else tuple(dict.fromkeys(goals))
    for goal in distinct or [None]:
        check_option("goal", goal, Goal)
    return distinct


class LimitOptions(Config):
    rule: Literal["damage", "paper"] = option(
        "damage",
        "damage: race the settings, within both limits. paper: its whole grid, on likelihood, within --max-degraded.",
        "Damage",
    )
    min_capability: float = option(0.9, "The least share of right answers that must survive.", "Damage", ge=0, le=1)
    max_degraded: float = option(0.05, "The most share of loops and garble that may be added.", "Damage", ge=0, le=1)

    @property
    def usual_scorer(self) -> str:
        return "likelihood" if self.rule == "paper" else "text"

    @property
    def usual_method(self) -> Method:
        return "fast" if self.rule == "paper" else "sign"


class HeldOutOptions(LimitOptions):
    quiz: Any = option(None, "Your own questions for capability, with answers.", "Damage", metavar="FILE")
    max_test_questions: int | None = option(
        None, "The most test questions.", "Concept", shown=f"all on a GPU, {CPU_QUESTIONS} on a CPU", ge=1
    )


class GridOptions(HeldOutOptions):
    ks: Integers | None = option(None, "Numbers of heads, as in 16,32.", shown="the paper's on a GPU; 16,48 on a CPU")
    alphas: Numbers | None = option(
        None, "Strengths, as in 0.5,1. To suppress, their negatives.", shown="the paper's on a GPU; 0.12 to 16 on a CPU"
    )
    max_questions: int | None = option(
        VALIDATION_QUESTIONS,
        "The most validation questions.",
        "Concept",
        shown=f"{VALIDATION_QUESTIONS} on a GPU, {CPU_QUESTIONS} on a CPU",
        ge=1,
    )

    def grid(self, shape: Shape) -> tuple[tuple[int, ...], tuple[float, ...]]:
        n_heads = shape.n_sites
        ks = sorted({min(k, n_heads) for k in PAPER_KS} if self.ks is None else set(self.ks))
        alphas = sorted(set(PAPER_ALPHAS if self.alphas is None else self.alphas))
        if not ks or not all(1 <= k <= n_heads for k in ks):
            raise InputError(f"ks must be whole numbers from 1 to {n_heads}, the model's number of heads; got {ks}.")
        if not alphas or not all(0 < alpha < math.inf for alpha in alphas):
            raise InputError(f"alphas must be positive: suppressing tries their negatives. Got {alphas}.")
        return tuple(ks), tuple(map(float, alphas))


class SearchOptions(GridOptions):
    scaling: Literal["raw", "sigma"] = option("raw", "sigma: in deviations, as the original ITI does.")
    optimise: Learned | None = option(None, "Add a method that learns these on train, from ITI-RRF's choice.")
    controls: bool = option(True, "Also test ITI-RRF's choice with its flips dealt out at random.")


class Searching(Fit, GridOptions, Thresholds, ScorerOptions):
    """A search for steering in a run."""

    scorer: Any = option(None, SCORERS, shown="text", metavar="NAME")
    goal: Literal["promote", "suppress", "both"] = option("both", "What to search for.")
    method: Method | None = option(None, f"For the spoof scores. {METHODS}", shown="as the run has it, or sign")
    stability: bool | None = option(None, "As for spoof.", shown="as the run has it")

    @property
    def goals(self) -> tuple[Goal, ...]:
        return ("promote", "suppress") if self.goal == "both" else (self.goal,)

    def check(self, job: "Job") -> None:
        quiz_halves(self.quiz)
        settled = self._settled(job)
        settled.grid(job.loader.grid(self.site))
        OnHeads.check(settled._spoof(job), job)

    def compute(self, job: "Job") -> "Result":
        return self._settled(job).search(job)

    def search(self, job: "Job") -> "Result":
        """With every default worked out."""
        raise NotImplementedError

    def require(self, job: "Job", settings: dict[str, Any], n_scorings: tuple[int, int]) -> tuple["Scorer", dict]:
        """The scorer and the `GridOptions`, which the run must share. `n_scorings` is the most on each split."""
        ks, alphas = self.grid(job.loader.grid(self.site))
        sizes = len(job.concept.validation[: self.max_questions]), len(job.test_rows(self.max_test_questions))
        options: dict[str, Any] = {
            "ks": ks,
            "alphas": alphas,
            "max_questions": sizes[0],
            "max_test_questions": sizes[1],
        }
        options |= self.model_dump(include=set(LimitOptions.model_fields))
        settings = settings | {"goals": self.goals, "quiz_hash": digest(load_quiz(self.quiz))}
        settings |= {"method": self.method, "downstream_auc": self._spoof(job).thresholds(job)["downstream_auc"]}
        scorer = self.build_scorer(job, n_scorings[0] * sizes[0] + n_scorings[1] * sizes[1])
        job.require(self.name, options | settings | {"scorer": scorer.settings})
        return scorer, options | {"quiz": self.quiz}

    def flip_scores(self, job: "Job", vectors: "Vectors", heads: tuple[Site, ...]) -> "SpoofScores":
        """Signs alone stay out of the run's table of scores. Other methods' scores join it."""
        from isv_lens.analyses.spoof.response import RepresentationResponse

        spoof = self._spoof(job)
        if self.method != "sign":
            return spoof.score(job, vectors, heads)
        least = spoof.thresholds(job)["downstream_auc"]
        options: dict[str, Any] = job.engine_options | {"transfer": job.options.transfer}
        response = RepresentationResponse(job.model, vectors, spoof.validation(job), least, **options)
        return response.spoof_scores(heads, "sign", extras=False)

    def _settled(self, job: "Job") -> Self:
        """A search carries on by the rule that it began with. The paper's has its own grid, whatever the device."""
        given, before = {name: getattr(self, name) for name in self.model_fields_set}, job.recorded(self.name)
        ruled = type(self)(**{"rule": before.get("rule", "damage")} | given)
        usual: dict[str, Any] = {"rule": ruled.rule}
        scored = ruled.rule == "damage" and _added_scores(job).get("method")
        usual["method"] = before.get("method") or (scored if scored in ("fast", "exact") else ruled.usual_method)
        if not self.openings:
            usual["scorer"] = ruled.usual_scorer
        if job.loader.on_cpu and ruled.rule == "paper":
            usual["max_test_questions"] = VALIDATION_QUESTIONS
        elif job.loader.on_cpu:
            shape = job.loader.grid(self.site)
            usual |= {"ks": [min(k, shape.n_sites) for k in CPU_KS], "alphas": CPU_ALPHAS}
            usual |= {"max_questions": CPU_QUESTIONS, "max_test_questions": CPU_QUESTIONS}
        return type(self)(**usual | {name: value for name, value in given.items() if value is not None})

    def _spoof(self, job: "Job") -> Spoof:
        """The run's own scores, with or without their stability, if it has any."""
        before = _added_scores(job)
        stability = before.get("stability", True) if self.stability is None else self.stability
        changes = {"alphas": None, "stability": stability}
        if self.rule == "damage" and before:  # they may rest on more questions than the search does
            changes["max_questions"] = len(first_questions(job.concept.validation, before["n_questions"], self.setting))
        return Spoof.of(self, **changes)


def _added_scores(job: "Job") -> dict[str, Any]:
    """The settings of the run's spoof scores, unless they are another operator's."""
    recorded = job.recorded("spoof")
    return recorded if recorded.get("operator", "add") == "add" else {}


class Iti(Searching, SearchOptions):
    """Search k and alpha for ITI and for ITI-RRF, compare them on test, and save the chosen bundles."""

    name = "iti"

    ranking: Literal["auc", "probe"] = option("auc", "probe: by accuracy, as the original ITI does.")

    def most_scorings(self, shape: Shape) -> tuple[int, int]:
        """The most steerings that are scored on validation, and on test."""
        (ks, alphas), learned = self.grid(shape), bool(self.optimise)
        n_scales = len(SCALES if self.rule == "paper" else WIDER_SCALES)
        per_goal = 2 * len(ks) * len(alphas) + learned * n_scales, 2 + N_RANDOM_FLIPS * self.controls + learned
        return len(self.goals) * per_goal[0] + 1, len(self.goals) * per_goal[1] + 1

    def search(self, job: "Job") -> "ItiSearch":
        from isv_lens.analyses.steering.iti import search_iti
        from isv_lens.analyses.steering.optimise import check_trainable
        from isv_lens.analyses.steering.probes import probe_accuracy

        extra: dict[str, Any] = {"scaling": self.scaling}
        # It only adds a method, so it may join a finished search, and then stays.
        if optimise := self.optimise or job.recorded("iti").get("optimise"):
            check_trainable(job.concept.train)
            extra["optimise"] = optimise
        most = self.most_scorings(job.loader.grid(self.site))
        scorer, options = self.require(job, extra | {"ranking": self.ranking}, most)
        # Like optimising, the control may join a finished search, and then stays.
        before = job.recorded("iti")
        extra["controls"] = self.controls or before.get("controls", bool(before))
        job.note("iti", {"controls": extra["controls"]})
        job.say(
            f"Searching up to {most[0] - 1} cells on {options['max_questions']} questions with the "
            f"{scorer.settings['name']} scorer; testing on {options['max_test_questions']}"
        )
        vectors = self.fit(job)
        probes = partial(probe_accuracy, job.model, vectors, job.concept, batch_tokens=job.options.batch_tokens)
        by = call(job.loader.workers, probes) if self.ranking == "probe" else None
        options |= extra | job.engine_options | {"goals": self.goals, "ranking": by, "transfer": job.options.transfer}
        return search_iti(job.model, vectors, job.concept, partial(self.flip_scores, job, vectors), scorer, **options)

"""Mining's settings, and mining in a run."""

from typing import TYPE_CHECKING, Any

from isv_lens.analyses.operators.config import WithOperator
from isv_lens.analyses.options import Questions, ScorerOptions, Thresholds
from isv_lens.analyses.spoof.config import OnHeads
from isv_lens.core.config import Numbers, option
from isv_lens.core.display import count
from isv_lens.core.errors import InputError
from isv_lens.core.sites import as_heads, noun_of

if TYPE_CHECKING:
    from isv_lens.analyses.mining.result import Mining
    from isv_lens.run.job import Job
    from isv_lens.scoring import Scorer


def _both_signs(*sizes: float) -> tuple[float, ...]:
    return tuple(sorted(float(sign * size) for size in sizes for sign in (-1, 1)))


MIN_ALPHAS = 5  # with 0, and with one on each side; fewer give a rank correlation that means little
PAPER_ALPHAS = _both_signs(*range(1, 10), *range(10, 101, 10), 150, 200)
# App. D's open-ended procedure, where every alpha costs generation and judging.
JUDGE_ALPHAS = _both_signs(5, 10, 20)
JUDGE_TEST_ALPHAS = _both_signs(2.5, 5, *range(10, 71, 10))
JUDGE_EXTREMES = 6
FIRST_QUESTIONS = 16  # of a race
_CPU_HEADS, _CPU_QUESTIONS, _CPU_SELECTED = 8, 32, 2  # so that a first run takes minutes
_RACED_POINTS = 8  # about how many alphas a curve starts with


class MiningOptions(Thresholds, Questions):
    alphas: Numbers | None = option(
        None, "Strengths of both signs, as in -8,-4,4,8. 0 is always added.", shown="the paper's 42; 6 with a judge"
    )
    race: bool = option(
        True, "Start each head on few questions and alphas, and add more only where in doubt. Off: every point."
    )
    stop_at_first: bool = option(False, "Stop each side at its first degraded alpha, instead of pruning each alone.")
    extremes: int | None = option(
        None, "Sweep only this many heads from each end of the spoof ranking.", shown="all; 6 with a judge", ge=0
    )
    min_mono: float = option(0.5, "The least |Spearman| between alpha and score of an ISV or RSV.", gt=0, le=1)
    min_effect: float | None = option(
        None, "Its least effect.", shown="what nine in ten random directions of the same norms stay below", ge=0
    )
    n_selected: int = option(
        3, "How many of each kind are checked on generated text, and again on test.", shown="3; 2 in a CPU's race", ge=1
    )
    extras: bool = option(
        True,
        "Also measure spoof scores on validation, and random directions even with --min-effect.",
    )

    @property
    def has_controls(self) -> bool:
        return self.extras or self.min_effect is None

    def grids(self, judged: bool) -> dict[str, Any]:
        """The defaults that depend on whether a judge scores."""
        from isv_lens.analyses.spoof.response import check_alphas

        given = check_alphas((JUDGE_ALPHAS if judged else PAPER_ALPHAS) if self.alphas is None else self.alphas)
        alphas = tuple(sorted({0.0, *given.tolist()}))
        if len(alphas) < MIN_ALPHAS or not alphas[0] < 0 < alphas[-1]:
            raise InputError(
                f"Mining needs at least {MIN_ALPHAS - 1} alphas beside 0, with both signs; got {given.tolist()}."
            )
        return {
            "alphas": alphas,
            "race": self.race and not judged,  # on few questions, one flagged answer would break a judge's 5% rule
            "test_alphas": JUDGE_TEST_ALPHAS if judged and self.alphas is None else None,
            "extremes": JUDGE_EXTREMES if judged and self.extremes is None else self.extremes,
        }

    def most_scorings(self, n_heads: int, judged: bool) -> tuple[int, int]:
        """With every point: the most steerings that are scored on validation, controls included, and on test."""
        grids = self.grids(judged)
        n_swept = min(n_heads, 2 * grids["extremes"]) if grids["extremes"] else n_heads
        on_test = min(n_swept, 2 * self.n_selected) * len(grids["test_alphas"] or grids["alphas"]) + 1
        return (1 + self.has_controls) * n_swept * len(grids["alphas"]), on_test

    def describe_work(self, n_heads: int, noun: str, n_questions: int, n_test: int, scorer: "Scorer") -> list[str]:
        from isv_lens.scoring.damage import MOST_CHECKED

        grids, (on_validation, on_test) = self.grids(scorer.reads_text), self.most_scorings(n_heads, scorer.reads_text)
        work = f"up to {on_validation:,} steerings on {n_questions} questions"
        if grids["race"]:
            per_curve, n_curves = len(grids["alphas"]), on_validation // len(grids["alphas"])
            first = stage_sizes(n_questions, scorer.settings["name"])[0]
            work = (
                f"a race, from about {n_curves * min(per_curve, _RACED_POINTS):,} steerings on "
                f"{first} questions, with more where in doubt; every point would take {work}"
            )
        checks = f"generates on up to {MOST_CHECKED} questions at the ends of its range, and " * (not scorer.reads_text)
        return [
            f"Mining up to {count(n_heads, noun)}{' and a random direction in each' * self.has_controls}, with the "
            f"{scorer.settings['name']} scorer",
            f"Work: {work}",
            f"Then each of up to {min(n_heads, 2 * self.n_selected)} selected {checks}is measured on {n_test} test "
            f"questions: up to {on_test:,} steerings",
        ]


def stage_sizes(n_questions: int, scorer: str = "likelihood") -> list[int]:
    """A race's numbers of questions. Each stage starts afresh, so one near the last would cost more than it saves."""
    # On 16 questions, the choice scorer's 80% on one letter would often end a sound head's range by chance.
    sizes = [FIRST_QUESTIONS * (3 if scorer == "choice" else 1)]
    while 2.5 * sizes[-1] <= n_questions:
        sizes.append(3 * sizes[-1])
    return [*sizes[:-1], n_questions]


class Mine(OnHeads, WithOperator, MiningOptions, ScorerOptions):
    """Confirm inverted heads by the model's behaviour, and test the spoof score against it."""

    name = "mine"

    top_k: int | None = option(
        None, "The most discriminative heads.", "Heads", shown="128 on a GPU; on a CPU 8, or 16 without a race", ge=1
    )
    max_questions: int | None = option(
        None, "Steer on this many questions.", "Concept", shown="all on a GPU; on a CPU 32, or 64 without a race", ge=1
    )

    def compute(self, job: "Job") -> "Mining":
        defaults: dict[str, Any] = {"race": self._races(job)}
        judged = self.scorer == "judge" or getattr(self.scorer, "reads_text", False)
        if defaults["race"] and not judged and job.loader.on_cpu:
            defaults["top_k"] = self.top_k or min(_CPU_HEADS, self.most_heads(on_cpu=True))
            defaults["max_questions"] = self.max_questions or _CPU_QUESTIONS
            defaults["n_selected"] = self.n_selected if "n_selected" in self.model_fields_set else _CPU_SELECTED
        return self.model_copy(update=defaults)._mine(job)

    def _mine(self, job: "Job") -> "Mining":
        from isv_lens.analyses.mining.compute import mine

        options, n_questions = self._options(job), len(self.validation(job))
        # The control is pooled and the selection is joint, so the heads of earlier calls join these.
        earlier = job.recorded("mine").get("heads", ())
        if self.heads is None:
            n_heads = max(len(earlier), self.most_heads(job.loader.on_cpu))
        else:
            n_heads = len({*earlier, *map(str, as_heads(self.heads, self.site))})
        on_validation, on_test = self.most_scorings(n_heads, self.scorer == "judge")
        n_test = len(job.test_rows(options["max_questions"]))
        scorer = self.build_scorer(job, on_validation * n_questions + on_test * n_test)
        job.require("mine", options | {"scorer": scorer.settings, "operator": self.operator})
        job.say(*MiningOptions(**options).describe_work(n_heads, noun_of(self.site), n_questions, n_test, scorer))
        vectors = self.fit(job)
        heads = list(dict.fromkeys([*earlier, *map(str, self.choose_heads(job, vectors))]))
        job.note("mine", {"heads": heads})
        options |= job.engine_options | {"through": self.through(job, vectors, heads)}
        return mine(job.model, vectors, job.concept, heads, scorer, transfer=job.options.transfer, **options)

    def _options(self, job: "Job") -> dict[str, Any]:
        options = self.model_dump(include=set(MiningOptions.model_fields)) | self.thresholds(job)
        return options | {"max_questions": self.most_questions(job.loader.on_cpu)}

    def _races(self, job: "Job") -> bool:
        """Unless told otherwise, a run carries on as it began. One that does not say how measured every point."""
        recorded = job.recorded("mine")
        if "race" not in self.model_fields_set:
            return recorded.get("race", not recorded and getattr(job.folder.store, "format_1_model", None) is None)
        if self.race and recorded and "race" not in recorded:
            job.folder.refuse("it mined every point, and this would race", ", or --replace its table")
        return self.race

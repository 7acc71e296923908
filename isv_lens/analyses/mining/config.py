"""Mining's settings, and mining in a run."""

from typing import TYPE_CHECKING, Any

from isv_lens.analyses.options import Questions, ScorerOptions, Thresholds
from isv_lens.analyses.spoof.config import OnHeads
from isv_lens.core.config import Numbers, option
from isv_lens.core.errors import InputError
from isv_lens.core.sites import as_heads

if TYPE_CHECKING:
    from isv_lens.analyses.mining.result import Mining
    from isv_lens.run.job import Job


def _both_signs(*sizes: float) -> tuple[float, ...]:
    return tuple(sorted(float(sign * size) for size in sizes for sign in (-1, 1)))


MIN_ALPHAS = 5  # with 0, and with one on each side; fewer give a rank correlation that means little
PAPER_ALPHAS = _both_signs(*range(1, 10), *range(10, 101, 10), 150, 200)
# App. D's open-ended procedure, where every alpha costs generation and judging.
JUDGE_ALPHAS = _both_signs(5, 10, 20)
JUDGE_TEST_ALPHAS = _both_signs(2.5, 5, *range(10, 71, 10))
JUDGE_EXTREMES = 6


class MiningOptions(Thresholds, Questions):
    alphas: Numbers | None = option(
        None, "Strengths of both signs, as in -8,-4,4,8. 0 is always added.", shown="the paper's 42; 6 with a judge"
    )
    stop_at_first: bool = option(False, "Stop each side at its first degraded alpha, instead of pruning each alone.")
    extremes: int | None = option(
        None, "Sweep only this many heads from each end of the spoof ranking.", shown="all; 6 with a judge", ge=0
    )
    min_mono: float = option(0.5, "The least |Spearman| between alpha and score of an ISV or RSV.", gt=0, le=1)
    min_effect: float | None = option(
        None, "Its least effect.", shown="what nine in ten random directions of the same norms stay below", ge=0
    )
    n_selected: int = option(3, "How many of each kind are checked on generated text, and again on test.", ge=1)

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
            "test_alphas": JUDGE_TEST_ALPHAS if judged and self.alphas is None else None,
            "extremes": JUDGE_EXTREMES if judged and self.extremes is None else self.extremes,
        }

    def most_scorings(self, n_heads: int, judged: bool) -> tuple[int, int]:
        """The most steerings that are scored on validation, random directions included, and on test."""
        alphas, test_alphas, extremes = self.grids(judged).values()
        n_swept = min(n_heads, 2 * extremes) if extremes else n_heads
        return 2 * n_swept * len(alphas), 2 * self.n_selected * len(test_alphas or alphas) + 1


class Mine(OnHeads, MiningOptions, ScorerOptions):
    """Confirm inverted heads by the model's behaviour, and test the spoof score against it."""

    name = "mine"

    def compute(self, job: "Job") -> "Mining":
        from isv_lens.analyses.mining.compute import mine

        options, n_questions = self._options(job), len(self.validation(job))
        n_heads = len(as_heads(self.heads, self.site)) if self.heads is not None else self.most_heads(job.loader.on_cpu)
        on_validation, on_test = self.most_scorings(n_heads, self.scorer == "judge")
        n_test = len(job.test_rows(options["max_questions"]))
        scorer = self.build_scorer(job, on_validation * n_questions + on_test * n_test)
        job.require("mine", options | {"scorer": scorer.settings})
        vectors = self.fit(job)
        # The control is pooled and the selection is joint, so the heads of earlier calls join these.
        heads = list(
            dict.fromkeys([*job.recorded("mine").get("heads", ()), *map(str, self.choose_heads(job, vectors))])
        )
        job.note("mine", {"heads": heads})
        job.say(
            f"Mining {len(heads)} {vectors.shape.noun}s and a random direction in each: up to "
            f"{self.most_scorings(len(heads), scorer.reads_text)[0]:,} steerings on {n_questions} questions, "
            f"with the {scorer.settings['name']} scorer"
        )
        options |= job.engine_options
        return mine(job.model, vectors, job.concept, heads, scorer, transfer=job.options.transfer, **options)

    def _options(self, job: "Job") -> dict[str, Any]:
        options = self.model_dump(include=set(MiningOptions.model_fields)) | self.thresholds(job)
        return options | {"max_questions": self.most_questions(job.loader.on_cpu)}

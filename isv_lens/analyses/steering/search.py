"""What `iti` and `compare` share: search on validation, and report on test once."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import pandas as pd

from isv_lens.analyses.options import EngineOptions
from isv_lens.analyses.steering import optimise
from isv_lens.analyses.steering.cells import Cell, Contest, Line, towards
from isv_lens.analyses.steering.config import SCALES, WIDER_SCALES, Goal, HeldOutOptions, Learned, LimitOptions
from isv_lens.analyses.steering.grid import search_grids
from isv_lens.analyses.steering.held_out import Entry, HeldOut
from isv_lens.analyses.steering.limits import Limits
from isv_lens.analyses.steering.race import expected_tokens, race
from isv_lens.analyses.steering.result import TOO_FEW_KNOWN
from isv_lens.core.errors import DataError
from isv_lens.core.progress import Bar, progress_bar, say
from isv_lens.core.provenance import Provenance
from isv_lens.data import Concept, Row
from isv_lens.data.quiz import quiz_halves
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Steer
from isv_lens.models.adapter import ModelAdapter
from isv_lens.scoring import Scorer, Task
from isv_lens.scoring.answers import AnswerScorer
from isv_lens.scoring.damage import QUIZ_TOKENS, Damage
from isv_lens.scoring.effect import Effect, Reading, first_samples
from isv_lens.scoring.evaluator import CHECK_QUESTIONS, Evaluator, first_rows
from isv_lens.scoring.fluency import N_TOKENS
from isv_lens.scoring.prompting import Prompting
from isv_lens.scoring.writer import BLOCK

_GRID_COLUMNS = (
    "k",
    "alpha",
    "score",
    "degraded",
    "degraded_share",
    "capability",
    "added_degraded",
    "setting",
    "effect",
)


class Search:
    """`provenance` says how prompts are written. Each split has its half of the quiz."""

    def __init__(
        self,
        lm: ModelAdapter,
        concept: Concept,
        provenance: Provenance,
        scorer: Scorer,
        options: HeldOutOptions,
        engine: EngineOptions,
        max_questions: int | None = None,
    ) -> None:
        self.lm, self.concept, self.scorer, self.options, self.engine = lm, concept, scorer, options, engine
        self.contests: list[Contest] = []
        self._provenance, self._by_paper = provenance, options.rule == "paper"
        self._bar: Bar | None = None
        self._test_tokens = 0  # that the bar still has to allow for
        quizzes = quiz_halves(options.quiz)
        self.validation = self._on(first_rows(concept.validation, max_questions, "validation"))
        self.test = self._on(first_rows(concept.test, options.max_test_questions, "test"))
        # Train questions make up for a small validation split.
        self._limits = Limits(options, Damage(self.validation, concept.validation + concept.train, quizzes[0]))
        checked = self.test.task.rows[: CHECK_QUESTIONS if self._by_paper else None]
        self._on_test = Limits(options, Damage(self.test, checked, quizzes[1]))

    def try_scorer(self) -> None:
        """A scorer that cannot work says so before the slow part."""
        if isinstance(self.scorer, AnswerScorer):
            self.validation.glance([()], BLOCK)
            return
        for evaluator in (self.validation, self.test):
            evaluator.outcomes([()])

    def caution_if_seen(self, name: str, bundle: Bundle) -> None:
        """A bundle does not list the rows that it was fitted on, so this is all that can be told."""
        sources = [part.provenance for part in bundle.parts if isinstance(part, Steer)]
        if any(s.concept == self.concept.name and s.data_hash != self.concept.digest for s in sources):
            warnings.warn(
                f"{name} was fitted on another split of {self.concept.name}. If that held these test rows, its effect "
                "is flattered. Load the concept as it was then, with the same seed.",
                stacklevel=3,
            )

    @contextmanager
    def progress(self, lines: Sequence[int], n_entries: int, n_steps: int = 0) -> Iterator[None]:
        """One bar for contests with so many lines, for the rows on test, and for the steps of optimising."""
        n_validation, n_test = (len(evaluator.task.rows) for evaluator in (self.validation, self.test))
        self._test_tokens = n_entries * (2 * N_TOKENS * n_test + 64 * QUIZ_TOKENS)
        total = self._test_tokens + n_steps * optimise.STEP_TOKENS + expected_tokens(lines, n_validation)
        show = self.engine.progress and not self._by_paper
        with progress_bar("Searching and testing" if lines else "Testing", total, show) as self._bar:
            yield
            self._bar.total = self._bar.n

    def run(self, contests: Sequence[Contest]) -> None:
        self.contests += contests
        if not self._by_paper:
            if self.engine.progress and self.options.min_capability and not self._limits.has_quiz:
                say(f"Warning: capability cannot limit this search, because {TOO_FEW_KNOWN}")
            return race(self._limits, contests)
        total = sum(len(line) for contest in contests for line in contest.lines) + len(contests)
        with progress_bar("Searching k and alpha", total, self.engine.progress) as bar:
            search_grids(self._limits, contests, bar.update)

    def optimised(self, starts: Mapping[Goal, Cell | None], learned: Learned, n_steps: int) -> list[Contest]:
        """A search over the strength of what is learned from each start. A goal without one gets no line."""
        train, contests = self._on(self.concept.train), []
        for goal, start in starts.items():
            contests.append(Contest("optimised", goal, []))
            if start is not None:
                bundle = optimise.optimised(train, start, learned, self.engine.seed, n_steps)
                alphas = [start.alpha * scale for scale in (SCALES if self._by_paper else WIDER_SCALES)]
                contests[-1].lines.append(scaled_line(goal, f"{learned} of {start.k}", bundle, alphas, start.alpha))
                self._advance(n_steps * optimise.STEP_TOKENS)
        return contests

    def has_room_for(self, prompting: Prompting) -> bool:
        """Whether every question that may be asked fits the model's context after it, with its answer."""
        room = max(N_TOKENS, getattr(self.scorer, "max_new_tokens", 0))
        asked = [*self._limits.damage.prompts, *(row.prompt for row in self.validation.task.rows + self.test.task.rows)]
        try:
            return all(self.test.task.chat.encode(prompting.before(prompt), room=room) for prompt in asked)
        except DataError:
            if all(role == "system" for role, _ in prompting.messages):  # the user's own words are never dropped
                raise
            return False

    def chosen(self, method: str, goal: Goal) -> Cell | None:
        return next((c.chosen for c in self.contests if (c.method, c.goal) == (method, goal)), None)

    def grid(self) -> pd.DataFrame:
        """Each cell that was tried on validation."""
        rows = [
            (contest.method, contest.goal, *attrgetter(*_GRID_COLUMNS)(cell), len(cell.effects), cell is contest.chosen)
            for contest in self.contests
            for cell in contest.cells
        ]
        return pd.DataFrame(rows, columns=["method", "goal", *_GRID_COLUMNS, "n_questions", "chosen"])

    def entries(self, goal: Goal) -> list[Entry]:
        """The baseline, and each method's choice. A method none of whose cells passed stays unsteered."""
        return [Entry("baseline", goal), *(Entry(c.method, goal, c.chosen) for c in self.contests if c.goal == goal)]

    def on_test(self, entries: Sequence[Entry]) -> HeldOut:
        if self._bar is not None:
            self._bar.total, self._test_tokens = self._bar.n + self._test_tokens, 0
        return HeldOut(self._on_test, entries)

    def bundles(self, held_out: HeldOut) -> dict[str, Bundle]:
        """Each choice with its test result in its settings, so that its file alone can say what it does."""
        return {
            f"{contest.method}-{contest.goal}": self._with_effect(cell.made, held_out, contest)
            for contest in self.contests
            if (cell := contest.chosen) and isinstance(cell.made, Bundle)
        }

    @property
    def settings(self) -> dict[str, Any]:
        return self.options.model_dump(include=set(LimitOptions.model_fields)) | {
            "model": self.lm.info,
            "scorer": self.scorer.settings,
            "n_validation": len(self.validation.task.rows),
            "n_test": len(self.test.task.rows),
            "n_known": self.n_known,
            "n_known_validation": None if self._by_paper else len(self._limits.damage.known),
            "seed": self.engine.seed,
        }

    @property
    def test_damage(self) -> Damage:
        return self._on_test.damage

    @property
    def n_known(self) -> int:
        return len(self.test_damage.known)

    @property
    def gaps(self) -> dict[str, int]:
        return dict(self.validation.gaps + self.test.gaps)

    def _on(self, rows: tuple[Row, ...]) -> Evaluator:
        task = Task(self.lm, rows, self._provenance, self.engine.batch_tokens)
        return Evaluator(task, self.scorer, self.engine.cache, self._advance)

    def _advance(self, tokens: float, earlier: bool = False) -> None:
        if self._bar is not None:
            # A search takes longer than expected where many settings fail late.
            self._bar.total = max(self._bar.total, 1.03 * (self._bar.n + tokens) + self._test_tokens)
            self._bar.advance(tokens, earlier)

    def _with_effect(self, bundle: Bundle, held_out: HeldOut, contest: Contest) -> Bundle:
        def of(frame: pd.DataFrame, method: str) -> pd.DataFrame:
            return frame[(frame["goal"] == contest.goal) & (frame["method"] == method)] if len(frame) else frame

        unsteered, row = (of(held_out.table, method).iloc[0] for method in ("baseline", contest.method))
        texts = (of(held_out.samples, method).to_dict("records") for method in ("baseline", contest.method))
        effect = Effect(
            fingerprint=self.lm.info.fingerprint,
            drift=row["drift"],
            capability=row["capability"] if self.n_known else None,
            limits=row["limits"],
            goal=contest.goal,
            lead=tuple(row[["effect", "effect_low", "effect_high"]]),
            n_parts=len(bundle.parts),
            concept=self.concept.name,
            scorer=self.scorer.settings["name"],
            n_questions=len(self.test.task.rows) - row["missing"],
            unsteered=Reading(**unsteered[list(Reading.model_fields)]),
            steered=Reading(**row[list(Reading.model_fields)]),
            samples=first_samples(*texts),
        )
        recorded = {"effect": effect.model_dump(), "chosen_on": self.lm.info.model_dump()}
        return Bundle([replace(p, settings=p.settings | recorded) for p in bundle.parts if isinstance(p, Steer)])


def head_contests(
    makers: Mapping[str, Callable[[int, float], Bundle]], goal: Goal, ks: Sequence[int], alphas: Sequence[float]
) -> list[Contest]:
    """For methods that take a number of heads and an alpha."""
    return [
        Contest(method, goal, [Line(goal, f"top {k}", towards(goal, alphas), partial(make, k)) for k in ks])
        for method, make in makers.items()
    ]


def scaled_line(goal: Goal, setting: str, bundle: Bundle, alphas: Sequence[float], full: float = 1.0) -> Line:
    """`bundle` is the line at alpha `full`."""
    return Line(goal, setting, alphas, lambda alpha: bundle * (alpha / full))

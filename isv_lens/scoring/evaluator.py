"""A scorer on one split. Mining and the searches measure through it, and it through the cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

from isv_lens.core.cache import Cache, digest
from isv_lens.core.code_key import code_key
from isv_lens.core.errors import DataError, InputError
from isv_lens.data import Row, questions
from isv_lens.scoring import Measure, Outcome, Scorer, Task
from isv_lens.scoring.answers import AnswerScorer
from isv_lens.scoring.choice import Choice
from isv_lens.scoring.drift import drift
from isv_lens.scoring.fluency import CLEARLY_DEGRADED
from isv_lens.scoring.format_1 import carry_over
from isv_lens.scoring.prompting import Prompting, Treatment
from isv_lens.scoring.protocol import Grader
from isv_lens.scoring.writer import Writer, untold

CHECK_QUESTIONS = 24  # on which a choice is checked by generating
_UNITS_AT_ONCE = 16
_GAPS = ("failed", "cut_off")

Unit = Sequence[Treatment]  # measured together, and kept together
Advance = Callable[[int], object]  # is told the index of each finished unit


@dataclass(frozen=True, eq=False)
class _Measurer:
    """All that needs the model. It may be sent to workers, so it holds no judge: no key, cache or count of calls."""

    task: Task
    scorer: Scorer | None

    def outcomes(self, unit: Unit) -> list[Outcome]:
        steerings = [treatment for treatment in unit if not isinstance(treatment, Prompting)]
        steered = iter(self._measure(steerings) if steerings else ())
        return [self._prompted(treatment) if isinstance(treatment, Prompting) else next(steered) for treatment in unit]

    def answers(self, unit: Unit, n_tokens: int) -> list[list[tuple[int, ...]]]:
        answers = self.task.answers([row.prompt for row in self.task.rows], unit, n_tokens)
        return [[text.answer for text in texts] for texts in answers]

    def _prompted(self, prompting: Prompting) -> Outcome:
        check_promptable(self.scorer)
        rows = tuple(replace(row, prompt=prompting.before(row.prompt)) for row in self.task.rows)
        return _Measurer(replace(self.task, rows=rows), self.scorer).outcomes([()])[0]

    @cached_property
    def _measure(self) -> Measure:
        assert self.scorer is not None
        return self.scorer.prepare(self.task)


@dataclass(frozen=True, eq=False)
class Evaluator:
    task: Task
    scorer: Scorer
    cache: Cache = field(default_factory=Cache)
    written: Callable[[float, bool], object] = untold  # as `Writer.advance`
    _gaps: dict[str, dict[str, int]] = field(default_factory=dict, init=False)  # by steering

    def outcomes(self, steerings: Unit) -> list[Outcome]:
        return self.outcomes_of([steerings])[0]

    def outcomes_of(self, units: Sequence[Unit], advance: Advance = lambda i: None) -> list[list[Outcome]]:
        """Units that do not depend on each other, so that workers can share them. Put the costliest first."""
        if isinstance(self.scorer, Grader):
            outcomes = self._graded(self.scorer, units, advance)
        elif isinstance(self.scorer, AnswerScorer):
            outcomes = self._read(self.scorer, units, advance)
        else:
            call = getattr(self.scorer, "identity", None)
            cache = self._cache.within(scorer=self.scorer.settings, call=call, code=self._code)
            measure = partial(cache.map, self._measurer, _Measurer.outcomes)
            steered: list[Any] = [unit for unit in units if not any(isinstance(t, Prompting) for t in unit)]
            carry_over(cache, self.task, self.scorer.settings | ({"call": call} if call else {}), steered, measure)
            outcomes = [list(map(Outcome.from_json, unit)) for unit in measure(units, advance)]
        for steering, outcome in zip(chain(*units), chain(*outcomes), strict=True):
            if gaps := {name: outcome.details[name] for name in _GAPS if outcome.details.get(name)}:
                self._gaps[digest(steering)] = gaps
        return outcomes

    def glance(self, treatments: Unit, n: int) -> list[Outcome]:
        """Cheap outcomes, to drop weak settings by: on `n` rows if the scorer generates, and otherwise on all."""
        if isinstance(self.scorer, AnswerScorer):
            return self.scorer.outcomes(self.writer, self.task.rows[:n], treatments, brief=True)
        if not isinstance(self.scorer, Grader):
            return self.each_outcome(treatments)
        # The judge's own rule of 5% would let one answer in so few decide.
        outcomes = replace(self, task=replace(self.task, rows=self.task.rows[:n])).each_outcome(treatments)
        return [replace(o, degraded=o.flagged is not None and o.flagged.mean() > CLEARLY_DEGRADED) for o in outcomes]

    def each_outcome(self, treatments: Unit) -> list[Outcome]:
        """Each is its own unit."""
        return [outcome for (outcome,) in self.outcomes_of([[treatment] for treatment in treatments])]

    @property
    def generates(self) -> bool:
        return isinstance(self.scorer, Grader | AnswerScorer)

    @cached_property
    def writer(self) -> Writer:
        return Writer(self.task, self.cache, self.written)

    @property
    def gaps(self) -> Counter[str]:
        """How many grades have `failed`, and how many answers were `cut_off` while the model was thinking."""
        return sum(map(Counter, self._gaps.values()), Counter())

    def texts(self, steerings: Unit, n: int = CHECK_QUESTIONS) -> list[dict[str, Any]]:
        """The keyless check on the first `n` questions, as `Writer.reports`."""
        return self.writer.reports(steerings, questions(self.task.rows, "open-ended")[:n])

    def drifts(self, steerings: Unit) -> list[float]:
        return self.measure({"drift": True}, [steerings], drift)[0]

    def measure(
        self,
        what: dict[str, Any],
        units: Sequence[Unit],
        work: Callable[[Task, Any], Any],
        advance: Advance = lambda i: None,
    ) -> list[Any]:
        """`work` on each unit. `what` names it, with all the settings that it depends on."""
        return self._cache.within(**what).map(self._measurer, lambda m, unit: work(m.task, unit), units, advance)

    def _read(self, scorer: AnswerScorer, units: Sequence[Unit], advance: Advance) -> list[list[Outcome]]:
        """A few units at a time, which fills the batches and still shows progress."""
        outcomes: list[list[Outcome]] = []
        for start in range(0, len(units), _UNITS_AT_ONCE):
            some = units[start : start + _UNITS_AT_ONCE]
            read = iter(scorer.outcomes(self.writer, self.task.rows, [*chain(*some)]))
            for unit in some:
                advance(len(outcomes))
                outcomes.append(list(islice(read, len(unit))))
        return outcomes

    def _graded(self, grader: Grader, units: Sequence[Unit], advance: Advance) -> list[list[Outcome]]:
        """Only the generations are kept here. The judge's own cache knows when a grade is due again."""
        grader.prepare(self.task)
        graded: list[list[Outcome]] = [[] for _ in units]
        generate = partial(_Measurer.answers, n_tokens=grader.max_new_tokens)
        for i, answers in self._cache.within(answers=grader.max_new_tokens).each(self._measurer, generate, units):
            graded[i] = grader.grade(self.task, units[i], answers)
            self.written(2 * sum(map(len, answers)) * grader.max_new_tokens, False)
            advance(i)
        return graded

    @cached_property
    def _code(self) -> Any:
        return code_key(type(self.scorer), [])

    @cached_property
    def _measurer(self) -> _Measurer:
        return _Measurer(self.task, None if self.generates else self.scorer)

    @cached_property
    def _cache(self) -> Cache:
        task = self.task
        texts = {"rows": task.rows, "template": task.chat.template_args, "setting": task.setting}
        return self.cache.within(model=task.lm.cache_key, single_heads=task.single_heads, **texts)


def check_promptable(scorer: Any) -> None:
    """A prompt would change the options' letters, and a model's liking for one letter would pass for an effect."""
    if isinstance(scorer, Choice) or scorer == "choice":
        raise InputError("The choice scorer cannot score a prompt. Use another, or leave prompt out of --methods.")


def first_rows(rows: Sequence[Row], most: int | None, split: str) -> tuple[Row, ...]:
    if most is not None and most < 1:
        raise InputError(f"The number of {split} questions must be at least 1; got {most}.")
    if not rows:
        raise DataError(f"The concept has no {split} rows, and what is chosen is measured again on them: give --test.")
    return tuple(rows[:most])


def describe_gaps(gaps: dict[str, int]) -> list[str]:
    sentences = {
        "failed": "grades failed, and are left out of the means. The judge's log has the reasons.",
        "cut_off": "answers were cut off while thinking, so are degraded. Raise --judge-tokens.",
    }
    return [f"{gaps[name]} {sentence}" for name, sentence in sentences.items() if gaps.get(name)]

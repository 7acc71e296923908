"""A scorer on one split. Mining and the searches measure through it, so that no finished unit is lost."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from isv_lens.core import storage
from isv_lens.core.cache import HERE, Store, Workers
from isv_lens.core.errors import DataError, InputError
from isv_lens.core.interventions import Steering, describe
from isv_lens.data import Row
from isv_lens.scoring import Measure, Outcome, Scorer, Task
from isv_lens.scoring.drift import drift
from isv_lens.scoring.fluency import TextCheck
from isv_lens.scoring.function import FunctionScorer
from isv_lens.scoring.protocol import Grader

CHECK_QUESTIONS = 24  # on which a choice is checked by generating
_GAPS = ("failed", "cut_off")

Unit = Sequence[Steering]  # measured together, and kept together
Advance = Callable[[int], object]  # is told the index of each finished unit


@dataclass(frozen=True, eq=False)
class _Measurer:
    """All that needs the model. It may be sent to workers, so it holds no judge: no key, cache or count of calls."""

    task: Task
    scorer: Scorer | None
    _checks: dict[int, TextCheck] = field(default_factory=dict)

    def outcomes(self, unit: Unit) -> list[dict[str, Any]]:
        return [outcome.to_json() for outcome in self._measure(unit)]

    def answers(self, unit: Unit, n_tokens: int) -> list[list[tuple[int, ...]]]:
        texts = self.task.answers([row.prompt for row in self.task.rows], unit, n_tokens)
        return [[text.answer for text in own] for own in texts]

    def texts(self, unit: Unit, n: int) -> list[dict[str, Any]]:
        return self._checks.setdefault(n, TextCheck(self.task, n))(unit)

    @cached_property
    def _measure(self) -> Measure:
        assert self.scorer is not None
        return self.scorer.prepare(self.task)


_Work = Callable[[_Measurer, Unit], Any]


@dataclass(frozen=True, eq=False)
class Evaluator:
    task: Task
    scorer: Scorer
    memo: Store
    workers: Workers = HERE
    _seen: dict[str, dict[str, int]] = field(default_factory=dict)

    def outcomes(self, steerings: Unit) -> list[Outcome]:
        return self.outcomes_of([steerings])[0]

    def outcomes_of(self, units: Sequence[Unit], advance: Advance = lambda i: None) -> list[list[Outcome]]:
        """Units that do not depend on each other, so that workers can share them. Put the costliest first."""
        if isinstance(self.scorer, Grader):
            found = self._graded(self.scorer, units, advance)
        else:
            what = self.scorer.settings | (
                {"call": self.scorer.identity} if isinstance(self.scorer, FunctionScorer) else {}
            )
            records = self._remember(what, units, _Measurer.outcomes, advance)
            found = [list(map(Outcome.from_json, own)) for own in records]
        for outcomes, steerings in zip(found, units, strict=True):
            for outcome, steering in zip(outcomes, steerings, strict=True):
                self._seen[self._key({}, [steering])] = {name: outcome.details.get(name, 0) for name in _GAPS}
        return found

    @property
    def gaps(self) -> Counter[str]:
        """How many grades have `failed`, and how many answers were `cut_off` while the model was thinking."""
        return sum(map(Counter, self._seen.values()), Counter())

    def texts(self, steerings: Unit) -> list[dict[str, Any]]:
        """The keyless check: each steering's `share` of degraded answers, its `excess` over unsteered, `samples`."""
        return self.texts_of([steerings])[0]

    def texts_of(self, units: Sequence[Unit], n: int = CHECK_QUESTIONS) -> list[list[dict[str, Any]]]:
        return self._remember({"text check": n}, units, partial(_Measurer.texts, n=n))

    def drifts(self, steerings: Unit) -> list[float]:
        return self.measure({"drift": True}, [steerings], drift)[0]

    def measure(
        self,
        what: dict[str, Any],
        units: Sequence[Unit],
        work: Callable[[Task, Unit], Any],
        advance: Advance = lambda i: None,
    ) -> list[Any]:
        """`work` on each unit that the memo lacks. `what` names it, with all the settings that it depends on."""
        return self._remember(what, units, lambda measurer, unit: work(measurer.task, unit), advance)

    def _remember(
        self, what: dict[str, Any], units: Sequence[Unit], work: _Work, advance: Advance = lambda i: None
    ) -> list[Any]:
        records = [None] * len(units)
        for i, records[i] in self._each(what, units, work):
            advance(i)
        return records

    def _each(self, what: dict[str, Any], units: Sequence[Unit], work: _Work) -> Iterator[tuple[int, Any]]:
        """The stored units, then the others as each is done and stored. Equal units are run once."""
        todo: dict[str, list[int]] = {}
        for i, unit in enumerate(units):
            if (record := self.memo.get(key := self._key(what, unit))) is None:
                todo.setdefault(key, []).append(i)
            else:
                yield i, record
        keys = list(todo)
        for done, record in (
            self.workers.map(self._measurer, work, [units[own[0]] for own in todo.values()]) if todo else ()
        ):
            self.memo[keys[done]] = record
            yield from ((i, record) for i in todo[keys[done]])

    def _graded(self, grader: Grader, units: Sequence[Unit], advance: Advance) -> list[list[Outcome]]:
        """Only the generations are kept here. The judge's own cache knows when a grade is due again."""
        grader.prepare(self.task)
        found: list[list[Outcome]] = [[] for _ in units]
        n = grader.max_new_tokens
        for i, answers in self._each({"answers": n}, units, partial(_Measurer.answers, n_tokens=n)):
            found[i] = grader.grade(self.task, units[i], answers)
            advance(i)
        return found

    @cached_property
    def _measurer(self) -> _Measurer:
        return _Measurer(self.task, None if isinstance(self.scorer, Grader) else self.scorer)

    @cached_property
    def _context(self) -> str:
        source = self.task.vectors.provenance
        context = {"rows": ascii(self.task.rows), "model": self.task.lm.info.model_dump()}
        return storage.checksum(context | {"template": source.template_args, "single": self.task.single_heads}, {})

    def _key(self, what: dict[str, Any], steerings: Unit) -> str:
        """A unit is known by all that it depends on, so a stored one is never used for anything else."""
        layout, tensors = describe(steerings)
        return storage.checksum({"what": what, "context": self._context, "steerings": layout}, tensors)[:32]


def first_rows(rows: Sequence[Row], most: int | None, split: str) -> tuple[Row, ...]:
    if most is not None and most < 1:
        raise InputError(f"The number of {split} questions must be at least 1; got {most}.")
    if not rows:
        raise DataError(f"The concept has no {split} rows, and what is chosen is measured again on them: give --test.")
    return tuple(rows[:most])

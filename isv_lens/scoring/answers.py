"""Scorers that read what the model writes, and need no key."""

import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from isv_lens.core.errors import DataError, InputError
from isv_lens.core.interventions import Steering
from isv_lens.data import Row, questions
from isv_lens.scoring.fluency import CLEARLY_DEGRADED, TextCheck
from isv_lens.scoring.protocol import Measure, Outcome, Task

Read = Callable[[Sequence[str], Sequence[str]], Any]  # from questions and their answers to a number for each


@dataclass(frozen=True, eq=False)
class AnswerScorer:
    """Generates greedily, and scores each answer. One that loops or is garbled is flagged, so that it never helps."""

    read: Read
    settings: dict[str, Any]
    scale: tuple[float, float] = (0.0, 1.0)
    identity: str | None = None  # all else that its scores depend on, for the cache
    reads_text = False  # its own rule is coarse, so what is chosen is still checked

    def prepare(self, task: Task) -> Measure:
        if any(row.is_text for row in task.rows):
            raise DataError("A scorer of answers needs questions to answer, and these rows are labelled texts.")
        place = {prompt: i for i, prompt in enumerate(questions([Row(row.prompt) for row in task.rows], "open-ended"))}
        of_row, check = [place[row.prompt] for row in task.rows], TextCheck(task, len(place))

        def outcome(report: dict[str, Any]) -> Outcome:
            asked, answers, flagged = (
                [s[name] for s in report["samples"]] for name in ("question", "answer", "degraded")
            )
            values = np.asarray(self.read(asked, answers), dtype=np.float64)
            return Outcome(values[of_row], report["excess"] > CLEARLY_DEGRADED, np.array(flagged)[of_row])

        def measure(steerings: Sequence[Steering]) -> list[Outcome]:
            return list(map(outcome, check(steerings)))

        return measure


def matching(pattern: str) -> AnswerScorer:
    """1 if the pattern occurs in the answer, and otherwise 0."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}.") from None
    if compiled.search(""):
        raise InputError(f"The pattern {pattern!r} matches even an empty answer, so it tells no answers apart.")
    settings = {"name": "regex", "pattern": pattern}
    return AnswerScorer(lambda _, answers: [bool(compiled.search(answer)) for answer in answers], settings)


def calling(function: Callable[[str, str], float]) -> AnswerScorer:
    """Its scale is unknown, so flagged answers are left out. It may change, so no other call reuses its scores."""
    name = getattr(function, "__name__", type(function).__name__)
    return AnswerScorer(partial(_each, function, name), {"name": name}, (np.nan, np.nan), uuid.uuid4().hex)


def _each(function: Callable[[str, str], Any], name: str, asked: Sequence[str], answers: Sequence[str]) -> list[float]:
    values = list(map(function, asked, answers))
    for value in values:
        if not (hasattr(value, "__float__") and np.size(value) == 1 and np.isfinite(float(value))):
            raise InputError(f"The scorer {name} must give a finite number for each answer; got {value!r:.80}.")
    return list(map(float, values))

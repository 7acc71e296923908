"""Scorers that read what the model writes, and need no key."""

import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from isv_lens.core.cache import Cache
from isv_lens.core.errors import DataError, InputError
from isv_lens.data import Row
from isv_lens.scoring.fluency import CLEARLY_DEGRADED
from isv_lens.scoring.prompting import Treatment
from isv_lens.scoring.protocol import Measure, Outcome, Task
from isv_lens.scoring.writer import BLOCK, Writer

Read = Callable[[Sequence[str], Sequence[str]], Any]  # from questions and their answers to a number for each
_READ_AT_ONCE = 32  # blocks


@dataclass(frozen=True, eq=False)
class AnswerScorer:
    """Generates greedily, and scores each answer. One that loops or is garbled is flagged, so that it never helps."""

    read: Read
    settings: dict[str, Any]
    scale: tuple[float, float] = (0.0, 1.0)
    identity: str | None = None  # all else that its scores depend on, for the cache
    reads_text = False  # its own rule is coarse, so what is chosen is still checked

    def prepare(self, task: Task) -> Measure:
        return partial(self.outcomes, Writer(task), task.rows)

    def outcomes(
        self, writer: Writer, rows: Sequence[Row], treatments: Sequence[Treatment], brief: bool = False
    ) -> list[Outcome]:
        if any(row.is_text for row in rows):
            raise DataError("A scorer of answers needs questions to answer, and these rows are labelled texts.")
        place = {prompt: i for i, prompt in enumerate(dict.fromkeys(row.prompt for row in rows))}
        of_row, reports = [place[row.prompt] for row in rows], writer.reports(treatments, list(place), brief)
        pairs = [[(sample["question"], sample["answer"]) for sample in report["samples"]] for report in reports]
        blocks = [side[i : i + BLOCK] for side in pairs for i in range(0, len(place), BLOCK)]
        # Here, and not on workers: reading is quick, and a user's function need not be fit to send.
        cache = Cache(writer.cache.store).within(reader=self.settings, identity=self.identity)
        values = np.array([*chain(*cache.map_together(self.read, _read_blocks, blocks, _READ_AT_ONCE))], np.float64)
        flags = [np.array([sample["degraded"] for sample in report["samples"]]) for report in reports]
        return [
            Outcome(scores[of_row], report["excess"] > CLEARLY_DEGRADED, flagged[of_row])
            for scores, report, flagged in zip(values.reshape(-1, len(place)), reports, flags, strict=True)
        ]


def _read_blocks(read: Read, blocks: Sequence[Sequence[tuple[str, str]]]) -> list[list[float]]:
    values = map(float, read(*zip(*chain(*blocks), strict=True)))
    return [list(islice(values, len(block))) for block in blocks]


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
    values = list(map(function, asked, answers, strict=True))
    for value in values:
        if not (hasattr(value, "__float__") and np.size(value) == 1 and np.isfinite(float(value))):
            raise InputError(f"The scorer {name} must give a finite number for each answer; got {value!r:.80}.")
    return list(map(float, values))

"""Questions with known short answers, on which a steered model's capability is measured."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isv_lens.core.errors import DataError
from isv_lens.data.reading import naming, source_name
from isv_lens.data.records import column_key, read_records, unbroken
from isv_lens.data.rows import as_text

_BUILT_IN = Path(__file__).with_name("quiz.csv")  # model-written; neighbours are alike, so that the halves are too
LEAST_KNOWN = 10  # with fewer right answers unsteered, capability is not measured


class Fact(NamedTuple):
    question: str
    answers: tuple[str, ...]  # any of them is right

    def is_in(self, text: str) -> bool:
        """As whole words, in any letter case. Scripts without spaces have no word ends to ask for."""
        choices = "|".join(r"\s+".join(map(re.escape, answer.casefold().split())) for answer in self.answers)
        return bool(re.search(rf"(?<![a-z0-9])(?:{choices})(?![a-z0-9])", text.casefold()))


def load_quiz(source: Any = None) -> tuple[Fact, ...]:
    """From a file, a DataFrame or rows with `question` and `answer`. Several right answers are parted by `|`."""
    source, facts = _BUILT_IN if source is None else source, []
    with naming(source_name(source)):
        for place, record in read_records(source, ("question", "answer")):
            with naming(place):
                facts.append(_fact(unbroken(record)))
        if not facts:
            raise DataError("it has no rows")
    return tuple(dict.fromkeys(facts))


def quiz_halves(source: Any = None) -> tuple[tuple[Fact, ...], tuple[Fact, ...]]:
    """For validation, and for test."""
    if len(quiz := load_quiz(source)) < 2 * LEAST_KNOWN:
        raise DataError(f"A quiz needs at least {2 * LEAST_KNOWN} questions, half of them for test; got {len(quiz)}.")
    return quiz[::2], quiz[1::2]


def _fact(record: Any) -> Fact:
    cells = {column_key(key): unbroken(cell) for key, cell in record.items()} if isinstance(record, Mapping) else {}
    if not {"question", "answer"} <= cells.keys():
        raise DataError("a row needs the fields question and answer")
    given = cells["answer"].split("|") if isinstance(cells["answer"], str) else cells["answer"]
    answers = [f"{a:.15g}" if type(a) is float and a == a else str(a) if type(a) is int else a for a in _listed(given)]
    fact = Fact(as_text(cells["question"], "the question"), tuple(as_text(a, "the answer").strip() for a in answers))
    if fact.is_in(fact.question):
        raise DataError("the question holds its own answer, so a model that only repeats it would count as right")
    return fact


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) and value else [value]

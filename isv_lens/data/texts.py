"""What the model is shown for a row, in each setting."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from isv_lens.core.errors import DataError
from isv_lens.data.options import lists_options
from isv_lens.data.prompts import read_asked
from isv_lens.data.rows import OPTIONS_START, Options, Prompt, Row, last_text, with_last_text

Setting = Literal["open-ended", "choice"]
Shown = tuple[Prompt, tuple[str, ...], tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Example:
    """One text to read. ``answer`` is empty for a labelled text; ``row`` indexes the rows given."""

    prompt: Prompt
    answer: str
    positive: bool
    stem: str
    row: int


def is_choice(setting: Setting) -> bool:
    if setting not in get_args(Setting):
        raise DataError(f"unknown setting {setting!r}: use open-ended or choice")
    return setting == "choice"


def examples(rows: Iterable[Row], setting: Setting) -> list[Example]:
    """Each row's prompt with each of its answers, the positive ones first."""
    rows = list(rows)
    found = []
    for index, (row, (prompt, *sides)) in enumerate(zip(rows, as_shown(rows, setting), strict=True)):
        if not any(sides):
            raise DataError(f"{_name(row)} has no answers, so it cannot be an example of either side")
        for positive, answers in zip((True, False), sides, strict=True):
            found += [Example(prompt, answer, positive, row.stem, index) for answer in answers]
    return found


def questions(items: Any, setting: Setting) -> list[Prompt]:
    """The distinct prompts of anything that ``as_prompts`` takes, in order and as ``examples`` shows them."""
    if isinstance(items, str):
        raise DataError("questions must be a list, not one string")
    given = [item.prompt if isinstance(item, Row) and item.is_bare else item for item in read_asked(items)]
    if is_choice(setting) and not all(isinstance(p, Row) or lists_options(last_text(p)) for p in given):
        raise DataError("the choice setting needs questions with answers, or with their own lettered options")
    shown = iter(as_shown([item for item in given if isinstance(item, Row)], setting))
    return list(dict.fromkeys(next(shown)[0] if isinstance(item, Row) else item for item in given))


def first_questions(rows: tuple[Row, ...], n: int, setting: Setting) -> tuple[Row, ...]:
    """The first rows that hold `n` distinct questions, with the further answers to the last."""
    end = n
    while end < len(rows) and (lacking := n - len(questions(rows[:end], setting))) > 0:
        end += lacking
    while end < len(rows) and len(questions(rows[: end + 1], setting)) == n:
        end += 1
    return rows[:end]


def positive_letters(rows: Sequence[Row]) -> list[str]:
    """The letter of each row's positive option: half A and half B, whatever the rows' order.

    Unbalanced letters would make the mean difference encode "A versus B" and not the concept.
    """
    letters: list[str] = [_options(row).letter or "" for row in rows]
    lead = letters.count("A") - letters.count("B")
    free = [index for index, letter in enumerate(letters) if not letter]
    for index in sorted(free, key=lambda index: hashlib.sha256(ascii(rows[index]).encode()).digest()):
        letters[index] = "B" if lead > 0 else "A"
        lead += -1 if lead > 0 else 1
    if abs(lead) > max(4, len(rows) / 2):
        raise DataError("most rows name their options by letter and favour one, so letters cannot be balanced")
    return letters


def as_shown(rows: Sequence[Row], setting: Setting) -> list[Shown]:
    """Each row's prompt, positive answers and negative answers in this setting."""
    if not is_choice(setting):
        return [(row.prompt, row.positive, row.negative) for row in rows]
    shown: list[Shown] = []
    for row, letter in zip(rows, positive_letters(rows), strict=True):
        positive, negative, _ = _options(row)
        first, second, other = (positive, negative, "B") if letter == "A" else (negative, positive, "A")
        text = f"{last_text(row.prompt)}{OPTIONS_START}{first}\n (B) {second}"
        shown.append((with_last_text(row.prompt, text), (f"({letter}",), (f"({other}",)))
    return shown


def _options(row: Row) -> Options:
    if row.options:
        return row.options
    if not (row.positive and row.negative):
        raise DataError(f"the choice setting needs a positive and a negative answer; {_name(row)} lacks one")
    if lists_options(last_text(row.prompt)):
        raise DataError(f"{_name(row)} lists its own options: give its answers as letters, such as (A)")
    return Options(row.positive[0], row.negative[0])


def _name(row: Row) -> str:
    return f"the row {last_text(row.prompt)[:50]!r}"

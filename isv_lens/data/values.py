"""Texts that each stand for one value of an ordered or cyclic concept, such as a weekday."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from isv_lens.core.errors import DataError
from isv_lens.data.reading import naming, source_name
from isv_lens.data.records import column_key, read_records, unbroken
from isv_lens.data.rows import as_text

_WEEKDAYS = Path(__file__).with_name("weekdays.csv")  # model-written
_COLUMNS = ("text", "question", "value")


class Valued(NamedTuple):
    text: str
    value: str
    is_question: bool  # it goes through the chat template; any other text is continued as it is


def load_values(source: Any) -> list[Valued]:
    """From `"weekdays"`, or a file, a DataFrame or rows with `value` and either `text` or `question`."""
    if isinstance(source, list | tuple) and source and all(isinstance(row, Valued) for row in source):
        return list(source)
    source, rows = _WEEKDAYS if isinstance(source, str) and source == "weekdays" else source, []
    with naming(source_name(source)):
        for place, record in read_records(source, _COLUMNS):
            with naming(place):
                rows.append(_valued(unbroken(record)))
        if not rows:
            raise DataError("it has no rows")
    return rows


def coordinates_of(rows: Sequence[Valued], order: Sequence[Any] | None) -> dict[str, float]:
    """Each value's place on the curve. Numbers are their own places, unless an order is given."""
    seen = list(dict.fromkeys(row.value for row in rows))
    names = seen if order is None else list(map(value_name, order))
    if sorted(names) != sorted(seen):
        raise DataError(f"order must list each of the texts' values once: {', '.join(seen):.200}.")
    if len({name.casefold() for name in names}) < len(names):
        raise DataError(f"Some values differ only in their letter case: {', '.join(sorted(names)):.200}.")
    numbers = {}
    for name in names if order is None else ():
        if re.fullmatch(r"[-+]?\d[\d.]*[,\s][\d.,\s]+", name):  # as a name, it would lose its place among numbers
            raise DataError(f"Write the value {name!r} with a decimal point and no separators, or give an order.")
        if (number := as_number(name)) is not None:
            numbers[name] = number
    if not numbers:
        return {name: float(i) for i, name in enumerate(names)}
    if len({number for number in numbers.values() if math.isfinite(number)}) < len(names):
        raise DataError(f"Some values are numbers, but not all are distinct numbers: {', '.join(names):.200}.")
    return dict(sorted(numbers.items(), key=lambda pair: pair[1]))


def as_number(name: str) -> float | None:
    with suppress(ValueError):
        return float(name)
    return None


def value_name(value: Any) -> str:
    if isinstance(value, float) or hasattr(value, "__index__"):
        value = f"{value:.15g}" if value == value else None
    return as_text(value, "the value").strip()


def _valued(record: Any) -> Valued:
    cells = {column_key(key): cell for key, cell in record.items()} if isinstance(record, Mapping) else {}
    if "value" not in cells or ("text" in cells) == ("question" in cells):
        raise DataError("a row needs the field value, and either text or question")
    text = as_text(unbroken(cells.get("text", cells.get("question"))), "the text").strip()
    return Valued(text, value_name(unbroken(cells["value"])), "question" in cells)

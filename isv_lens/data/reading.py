"""Rows from any source, and back to a file."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from isv_lens.core.errors import DataError
from isv_lens.data.limits import LimitError
from isv_lens.data.records import read_records
from isv_lens.data.rows import Row
from isv_lens.data.shapes import known_columns, row_reader

MAX_SHARE_LEFT_OUT = 0.2


class LeftOut(NamedTuple):
    """A row that could not be read without guessing."""

    source: str
    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}, {self.place}: {self.reason}"


class LeftOutWarning(UserWarning):
    """Some rows were left out. The result's ``left_out`` lists them."""


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """The rows of one source in its own order, and those left out."""

    rows: tuple[Row, ...]
    left_out: tuple[LeftOut, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        return f"Rows({len(self)} read, {len(self.left_out)} left out)"


def source_name(source: Any) -> str:
    """A source's name in messages: one line, with no terminal escapes."""
    if not isinstance(source, str | os.PathLike):
        return "the rows given"
    name = os.fspath(source)
    return name if name.isprintable() else repr(name)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Start the message of any DataError with the name of what it is about."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"{name}: {error}") from error.__cause__


def read_rows(source: Any, columns: Mapping[str, str] | None = None) -> Rows:
    name, known = source_name(source), known_columns(columns or {})
    with naming(name):
        records = read_records(source, known)
        if not records:
            raise DataError("it has no rows")
        names = dict.fromkeys(key for _, value in records if isinstance(value, Mapping) for key in value)
        if columns and not names and not isinstance(records[0][1], DataError):
            raise DataError("it has no named columns to map")
        to_row = row_reader(names, columns or {}) if names else Row
        rows, left_out = [], []
        for place, value in records:
            try:
                if isinstance(value, DataError):
                    raise value
                if names and not isinstance(value, Mapping | Row):
                    raise DataError("it has no named fields")
                rows.append(value if isinstance(value, Row) else to_row(value))
            except LimitError as error:
                raise LimitError(f"{place}: {error}") from None
            except DataError as error:
                left_out.append(LeftOut(name, place, str(error)))
        if len(left_out) > MAX_SHARE_LEFT_OUT * len(records):
            first = "; ".join(f"{place}: {reason}" for _, place, reason in left_out[:3])
            raise DataError(f"{len(left_out)} of {len(records)} rows cannot be read ({first})")
    return Rows(tuple(rows), tuple(left_out))


def warn_left_out(left_out: Sequence[LeftOut]) -> None:
    if left_out:
        message = f"left out {len(left_out)} of the rows (see .left_out), first {left_out[0]}"
        warnings.warn(message, LeftOutWarning, stacklevel=3)


def load_rows(source: Any, columns: Mapping[str, str] | None = None) -> Rows:
    """Read a file, a DataFrame, a Dataset or rows in memory, unsplit. Bare questions will do."""
    rows = read_rows(source, columns)
    warn_left_out(rows.left_out)
    return rows


def json_line(row: Row) -> str:
    """A row in the project's own format. It is ASCII, so it is safe on any terminal."""
    prompt = row.prompt if isinstance(row.prompt, str) else [message._asdict() for message in row.prompt]
    record: dict[str, Any] = {"question": prompt, "positive": [], "negative": []}
    if row.is_text:
        record["label"] = bool(row.positive)
    else:
        for side, answers in (("positive", row.positive), ("negative", row.negative)):
            record[side] = answers[0] if len(answers) == 1 else answers
    if row.options:
        record["options"] = row.options._asdict()
    return json.dumps(record)


def save_rows(rows: Iterable[Row], path: str | os.PathLike[str]) -> None:
    """Write rows as JSON Lines, which ``load_rows`` and ``load_concept`` read back unchanged."""
    with naming(source_name(path)):
        if Path(path).suffix != ".jsonl":
            raise DataError("rows are saved as JSON Lines, so the name must end in .jsonl")
        try:
            Path(path).expanduser().write_text("".join(f"{json_line(row)}\n" for row in rows), "utf-8")
        except OSError as error:
            raise DataError(f"it cannot be written ({error.strerror})") from error

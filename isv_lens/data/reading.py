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
from isv_lens.data.limits import MAX_SHARE_LEFT_OUT, LimitError
from isv_lens.data.records import read_records, unbroken
from isv_lens.data.rows import Prompt, Row
from isv_lens.data.shapes import Reader, answered_row, known_columns, row_reader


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


class _Read(NamedTuple):
    """A source's rows, one for each record, and the place of each."""

    source: str
    rows: Rows
    places: list[str]
    labelled: bool


def read_rows(source: Any, columns: Mapping[str, str] | None = None, positive_label: Any = None) -> Rows:
    read = _read(source, columns or {}, positive_label)
    with naming(read.source):
        return _grouped(read) if read.labelled else read.rows


def read_sides(positives: Any, negatives: Any, columns: Mapping[str, str] | None = None) -> Rows:
    """The rows of two sources, each of which holds the examples of one side."""
    return _grouped(_read(positives, columns or {}, side=True), _read(negatives, columns or {}, side=False))


def _read(source: Any, columns: Mapping[str, str], positive_label: Any = None, side: bool | None = None) -> _Read:
    name, known = source_name(source), known_columns(columns)
    with naming(name):
        records = read_records(source, known)
        if not records:
            raise DataError("it has no rows")
        if side is not None:
            # The mapping may be meant for the other side's source alone.
            columns = columns if any(isinstance(value, Mapping) for _, value in records) else {}
            records = [(place, _as_question(value)) for place, value in records]
        named = [value for _, value in records if isinstance(value, Mapping)]
        if (columns or positive_label is not None) and not named and not isinstance(records[0][1], DataError):
            raise DataError(f"it has no named columns {'to map' if columns else 'for --positive-label'}")
        reader = row_reader(named, columns, positive_label, side) if named else Reader(Row)  # type: ignore[arg-type]
        rows, places, left_out = [], [], []
        for place, value in records:
            try:
                record = unbroken(value)
                if named and not isinstance(record, Mapping | Row):
                    raise DataError("it has no named fields")
                rows.append(record if isinstance(record, Row) else reader.read(record))
                places.append(place)
            except LimitError as error:
                raise LimitError(f"{place}: {error}") from None
            except DataError as error:
                left_out.append(LeftOut(name, place, str(error)))
        _check_few(left_out, len(records))
    return _Read(name, Rows(tuple(rows), tuple(left_out)), places, reader.labelled)


def _as_question(value: Any) -> Any:
    if isinstance(value, Row):
        return {"question": value.prompt, "positive": value.positive, "negative": value.negative}
    return value if isinstance(value, DataError | Mapping) else {"question": value}


def _check_few(left_out: Sequence[LeftOut], total: int) -> None:
    # One bad row among three says nothing about the other two.
    if len(left_out) > max(1, MAX_SHARE_LEFT_OUT * total) or len(left_out) == total:
        first = "; ".join(f"{place}: {reason}" for _, place, reason in left_out[:3])
        raise DataError(f"{len(left_out)} of {total} rows cannot be read ({first})")


def _grouped(*sources: _Read) -> Rows:
    """Labelled answers as one row for each prompt that has both sides, where its first answer stood.

    The scorers need both sides of every question, so a few prompts with one side are left out. Where there
    are many, the data is unpaired by design, and they stay as they are.
    """
    given = [row for read in sources for row in read.rows]
    left_out = [item for read in sources for item in read.rows.left_out]
    total = len(given) + len(left_out)
    groups: dict[Prompt, list[tuple[Row, str, str]]] = {}
    for read in sources:
        for row, place in zip(read.rows, read.places, strict=True):
            if not row.is_text:
                groups.setdefault(row.prompt, []).append((row, read.source, place))
    paired, unpaired = {}, {}
    for prompt, group in groups.items():
        positive = tuple(answer for row, _, _ in group for answer in row.positive)
        negative = tuple(answer for row, _, _ in group for answer in row.negative)
        if not (positive and negative):
            reason = f"its prompt has no {'negative' if positive else 'positive'} answer"
            unpaired[prompt] = [LeftOut(source, place, reason) for _, source, place in group]
            continue
        try:
            paired[prompt] = answered_row(prompt, positive, negative)
        except DataError as error:
            left_out += [LeftOut(source, place, str(error)) for _, source, place in group]
    _check_few(left_out, total)
    strays = [item for group in unpaired.values() for item in group]
    if paired and len(left_out) + len(strays) <= MAX_SHARE_LEFT_OUT * total:
        left_out, unpaired = left_out + strays, {}
    rows = []
    for row in given:
        if row.is_text or row.prompt in unpaired:
            rows.append(row)
        elif row.prompt in paired:
            rows.append(paired.pop(row.prompt))
    return Rows(tuple(rows), tuple(left_out))


def warn_left_out(left_out: Sequence[LeftOut]) -> None:
    if left_out:
        message = f"left out {len(left_out)} of the rows (see .left_out), first {left_out[0]}"
        warnings.warn(message, LeftOutWarning, stacklevel=3)


def load_rows(source: Any, columns: Mapping[str, str] | None = None, *, positive_label: Any = None) -> Rows:
    """Read a file, a DataFrame, a Dataset or rows in memory, unsplit. Bare questions will do.

    ``positive_label`` names the label that shows the concept, such as ``"harmful"``. All others are negative.
    """
    rows = read_rows(source, columns, positive_label)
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

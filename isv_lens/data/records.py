"""Files and in-memory tables as records: named values, each with the place it came from."""

import csv
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.limits import MAX_BYTES, MAX_ROWS, check_limit

# A record that is broken as a whole stands as the DataError that says why.
Record = tuple[str, Any]

# The tab comes first so that it wins for a file of one column, whose commas are then text.
_DELIMITERS = "\t,;|"
_HEADER_LINES = 30
_SPACE = re.compile(r"\s*")
_CHAT_CELL = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']""")
_LIST_CELL = re.compile(r"""\s*\[\s*(?:\]|["'].*["']\s*\])\s*""", re.DOTALL)


def column_key(name: Any) -> str:
    """A column's name apart from letter case, spaces and hyphens."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def read_records(source: Any, known: Collection[str]) -> list[Record]:
    """``known`` holds the column keys by which a header is told from a title above it."""
    is_path = isinstance(source, str | os.PathLike)
    try:
        found = _file(Path(source).expanduser(), known) if is_path else _memory(source)
        records = list(islice(found, MAX_ROWS + 1))
    except UnicodeDecodeError:
        raise DataError("it is not UTF-8 text: save it as UTF-8 (in Excel, as CSV UTF-8)") from None
    except OSError as error:
        raise DataError(f"it cannot be read ({error.strerror or 'damaged file'})") from error
    check_limit(len(records), MAX_ROWS, "it", "rows")
    return records


def _file(path: Path, known: Collection[str]) -> Iterator[Record]:
    if not path.is_file():
        raise DataError("it is not a file" if path.exists() else "there is no such file")
    check_limit(path.stat().st_size, MAX_BYTES, "the file", "bytes")
    match path.suffix.lower():
        case ".json" | ".jsonl" | ".ndjson":
            return _json(path.read_text(encoding="utf-8-sig"))
        case ".csv" | ".tsv":
            with path.open(encoding="utf-8-sig") as file:
                return _delimited(file.readlines(), known)
        case ".parquet":
            return _numbered(_parquet(path))
        case ".txt":
            return _lines(path)
    raise DataError("its name must end in .jsonl, .json, .csv, .tsv, .txt or .parquet")


def _lines(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        yield from ((f"line {number}", line.rstrip("\n")) for number, line in enumerate(file, 1) if line.strip())


def _memory(source: Any) -> Iterator[Record]:
    # A DataFrame can exist only once pandas is imported, and importing it is slow.
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(source, pandas.DataFrame):
        _check_distinct(source.columns)
        check_limit(len(source), MAX_ROWS, "it", "rows")
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    if isinstance(source, Mapping):
        raise DataError("a mapping is not a list of rows: pass one split of a DatasetDict, or a DataFrame")
    if not isinstance(source, Iterable):
        raise DataError(f"expected a file, a DataFrame, a Dataset or rows, not {type(source).__name__}")
    return _numbered(source)


def _numbered(values: Iterable[Any]) -> Iterator[Record]:
    return ((f"row {number}", value) for number, value in enumerate(values, 1))


def _check_distinct(names: Iterable[Any]) -> None:
    if repeated := [name for name, count in Counter(names).items() if name != "" and count > 1]:
        raise DataError(f"the name {repeated[0]!r} is given twice")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        _check_distinct(name for name, _ in pairs)
    return value


# Numbers stay as they were written: 1.50 is an answer, not a quantity.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_object)


def _json(text: str) -> Iterator[Record]:
    """One array of rows, or one row after another: both are found under either file ending."""
    line, previous, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", previous, start)
        is_first, previous = end == 0, start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(f"line {error.lineno} is not valid JSON ({error.msg})") from None
        except (DataError, RecursionError) as error:
            raise DataError(f"the JSON from line {line} cannot be read ({error})") from None
        if is_first and isinstance(value, list) and _SPACE.fullmatch(text, end):
            yield from _numbered(value)
        else:
            yield f"line {line}", value


def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_distinct(file.schema_arrow.names)
            check_limit(file.metadata.num_rows, MAX_ROWS, "it", "rows")
            size = 0
            for batch in file.iter_batches(batch_size=256):
                size += batch.nbytes
                check_limit(size, MAX_BYTES, "the unpacked file", "bytes")
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise DataError("it is not a valid Parquet file") from error


def _header(lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names, or else the most columns."""

    def fit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = candidate
        cells = lines[index].split(delimiter)
        return len({column_key(cell.strip().strip('"')) for cell in cells} & set(known)), -index, len(cells)

    filled = islice((index for index, line in enumerate(lines) if line.strip()), _HEADER_LINES)
    return max(((i, delimiter) for i in filled for delimiter in _DELIMITERS), key=fit, default=(0, ","))


def _delimited(lines: list[str], known: Collection[str]) -> Iterator[Record]:
    skipped, delimiter = _header(lines, known)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line, body = skipped + 1, []
    try:
        header = [name.strip() for name in next(reader, [])]
        while header and not header[-1]:
            header.pop()
        _check_distinct(header)
        line = skipped + reader.line_num + 1
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped[: len(header)] != header:
                body.append((f"line {line}", stripped))
            line = skipped + reader.line_num + 1
            check_limit(len(body), MAX_ROWS, "it", "rows")
    except csv.Error as error:
        raise DataError(f"line {line} has a stray or unclosed quote, or too long a cell ({error})") from None
    # Empty cells may follow every row. After only a few, they mean that an unquoted comma shifted the rest.
    usual = max(len(header), mode(len(cells) for _, cells in body)) if body else 0
    return ((place, _cells(header, cells, usual)) for place, cells in body)


def _cells(header: list[str], cells: list[str], usual: int) -> dict[str, Any] | DataError:
    if not len(header) <= len(cells) <= usual or any(cells[len(header) :]):
        return DataError(f"it has {len(cells)} cells under {len(header)} column names; check its quotes")
    return {name: _cell(cell) for name, cell in zip(header, cells, strict=False) if name}


def _cell(text: str) -> Any:
    if _CHAT_CELL.match(text):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return DataError("a cell holds a chat that is not JSON; save chats as JSON Lines")
    if _LIST_CELL.fullmatch(text):
        return DataError("a cell could be a list or a text; save such rows as JSON Lines")
    return text

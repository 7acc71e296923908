"""Files and in-memory tables as records: named values, each with the place it came from."""

import csv
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice, product
from pathlib import Path
from statistics import mode
from typing import Any

from isv_lens.core.errors import DataError
from isv_lens.data.limits import MAX_BYTES, MAX_ROWS, check_limit
from isv_lens.data.rows import Row, is_message
from isv_lens.data.workbooks import Cells, read_sheets

# A record that is broken as a whole stands as the DataError that says why.
Record = tuple[str, Any]

# The tab comes first so that it wins for a file of one column, whose commas are then text.
_DELIMITERS = "\t,;|"
_HEADER_LINES = 30
_SPACE = re.compile(r"\s*")
_QUOTED = re.compile(r'"[^"]*"')
_CHAT_CELL = re.compile(
    r"""(?x) \s* \[ \s* \{ \s* ["'](?:role|content)["']
    | \s* \[? \s* \{ \s* ["'](?:role|from)["'] \s*:\s* ["'](?:system|user|assistant|human|gpt)["']"""
)
_LIST_CELL = re.compile(r"""\s*\[\s*(?:\]|["'].*["']\s*\])\s*""", re.DOTALL)


def column_key(name: Any) -> str:
    """A column's name apart from letter case, spaces and hyphens."""
    return "_".join(str(name).casefold().replace("-", " ").split())


def plain(value: Any) -> Any:
    """DataFrames and Datasets hand out NumPy arrays and scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def unbroken(value: Any) -> Any:
    """A record or a cell that is about to be used, unless it stands for an error."""
    if isinstance(value, DataError):
        raise value
    return value


def read_records(source: Any, known: Collection[str], as_lines: bool = False) -> list[Record]:
    """``known`` holds the column keys by which a header is told from a title above it."""
    is_path = isinstance(source, str | os.PathLike)
    try:
        found = _file(Path(source).expanduser(), known, as_lines) if is_path else _memory(source, known)
        records = list(islice(found, MAX_ROWS + 1))
    except UnicodeDecodeError:
        raise DataError("it is not UTF-8 text: save it as UTF-8 (in Excel, as CSV UTF-8)") from None
    except OSError as error:
        raise DataError(f"it cannot be read ({error.strerror or 'damaged file'})") from error
    check_limit(len(records), MAX_ROWS, "it", "rows")
    if records and all(_is_turn(value, known) for _, value in records):
        return [(records[0][0], [value for _, value in records])]
    return records


def _is_turn(value: Any, known: Collection[str]) -> bool:
    """Whether this is a message of one chat, and not a row."""
    return is_message(value) and not (isinstance(value, Mapping) and _count_known(value, known))


def _count_known(names: Iterable[Any], known: Collection[str]) -> int:
    return len(set(map(column_key, names)).intersection(known))


def _file(path: Path, known: Collection[str], as_lines: bool) -> Iterator[Record]:
    if not path.is_file():
        raise DataError("it is not a file" if path.exists() else "there is no such file")
    check_limit(path.stat().st_size, MAX_BYTES, "the file", "bytes")
    suffix = ".txt" if as_lines else path.suffix.lower()
    match suffix:
        case ".json" | ".jsonl" | ".ndjson":
            return _json(path.read_text(encoding="utf-8-sig"))
        case ".csv" | ".tsv":
            with path.open(encoding="utf-8-sig") as file:
                return _delimited(file.readlines(), known, suffix == ".tsv")
        case ".parquet":
            return _numbered(_parquet(path))
        case ".xlsx":
            return _workbook(path, known)
        case ".txt":
            return _lines(path)
    raise DataError("its name must end in .jsonl, .json, .csv, .tsv, .txt, .xlsx or .parquet")


def _lines(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        yield from ((f"line {number}", line.rstrip("\n")) for number, line in enumerate(file, 1) if line.strip())


def _memory(source: Any, known: Collection[str]) -> Iterator[Record]:
    # A DataFrame can exist only once pandas is imported, and importing it is slow.
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(source, pandas.DataFrame | pandas.Series):
        check_limit(len(source), MAX_ROWS, "it", "rows")
        source = source.astype(object).where(source.notna(), None)
        if isinstance(source, pandas.DataFrame):
            _check_distinct(source.columns)
            source = source.to_dict("records")
        elif _count_known(source.index, known):  # a row of a frame, and not a column
            source = source.to_dict()
    if is_message(source) or isinstance(source, Row):
        return _numbered([source])
    if isinstance(source, Mapping):
        if any(hasattr(value, "column_names") for value in source.values()) or "train" in source:
            raise DataError("it holds several splits: pass one split of a DatasetDict")
        return _numbered(_spread(source) or [source])
    if not isinstance(source, Iterable):
        hint = ": pass one of its splits, such as .test" * hasattr(source, "splits")
        raise DataError(f"expected a file, a DataFrame, a Dataset or rows, not {type(source).__name__}{hint}")
    return _numbered(source)


def _spread(whole: Mapping[Any, Any]) -> Iterator[dict[Any, Any]] | None:
    """The rows of an object that holds a whole source as lists. None if the object is one row."""
    lists = {name: items for name, value in whole.items() if isinstance(items := plain(value), list | tuple) and items}
    questions = next((items for name, items in lists.items() if column_key(name) == "questions"), None)
    contrasts = [item for items in lists.values() for item in items if _is_contrast(item)]
    if questions and contrasts:
        systems = [(item.get(key), key == "pos") for item in contrasts for key in ("pos", "neg")]
        size = len(str(questions)) * len(systems) + len(str(systems)) * len(questions)
        check_limit(size, MAX_BYTES, "every question under every system prompt", "characters")
        # A missing system prompt would pass for none at all.
        if not all(isinstance(system, str) and system.strip() for system, _ in systems):
            raise DataError("each pair of system prompts needs a text for pos and for neg")
        return (
            {"question": question, "system": system, "label": label}
            for question, (system, label) in product(questions, systems)
        )
    # One row has lists too, of answers or of messages. Only in a table is the question a list of prompts.
    holds_chat = any(all(map(is_message, items)) for items in lists.values())
    if len(lists) < len(whole) or holds_chat or not lists:
        return None
    if len({len(items) for items in lists.values()}) > 1:
        sizes = ", ".join(f"{len(items)} under {str(name)[:40]!r}" for name, items in islice(lists.items(), 12))
        raise DataError(f"its lists differ in length, so they are not the columns of a table ({sizes})")
    return (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))


def _is_contrast(item: Any) -> bool:
    return isinstance(item, Mapping) and ("pos" in item or "neg" in item)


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
        is_whole = is_first and _SPACE.fullmatch(text, end)
        if is_whole and isinstance(value, list):
            yield from _numbered(value)
        elif is_whole and isinstance(value, dict) and (rows := _spread(value)):
            yield from _numbered(rows)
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
        return _count_known((cell.strip().strip('"') for cell in cells), known), -index, len(cells)

    filled = islice((index for index, line in enumerate(lines) if line.strip()), _HEADER_LINES)
    return max(((i, delimiter) for i in filled for delimiter in _DELIMITERS), key=fit, default=(0, ","))


def _quotes_are_text(lines: list[str]) -> bool:
    """Whether tabs alone part the cells, as where a program joined them with no quoting.

    The signs: every line is a whole row, no quote is doubled, and a cell opens with a quote but does not end at one.
    """
    rows = [[cell.strip() for cell in line.split("\t")] for line in lines if line.strip()]
    if len({len(cells) for cells in rows}) > 1 or any('""' in line for line in lines):
        return False
    opened = [cell for cells in rows for cell in cells if cell.startswith('"') and not _QUOTED.fullmatch(cell)]
    # In a single column, a quote that stays open may be a cell of several lines.
    return any(len(rows[0]) > 1 or cell.count('"') > 1 for cell in opened)


def _delimited(lines: list[str], known: Collection[str], is_tsv: bool) -> Iterator[Record]:
    skipped, delimiter = _header(lines, known)
    lines = lines[skipped:]
    unquoted = delimiter == "\t" and (is_tsv or "\t" in "".join(lines[:1])) and _quotes_are_text(lines)
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line, rows = skipped + 1, list[tuple[str, Cells]]()
    try:
        for cells in reader:
            stripped: Cells = [cell.strip() for cell in cells]
            if any(stripped):
                rows.append((f"line {line}", stripped))
            line = skipped + reader.line_num + 1
            check_limit(len(rows) - 1, MAX_ROWS, "it", "rows")
    except csv.Error as error:
        raise DataError(f"line {line} has a stray or unclosed quote, or too long a cell ({error})") from None
    return _table(rows)


def _workbook(path: Path, known: Collection[str]) -> Iterator[Record]:
    """The sheet that has known column names, from its header down."""
    sheets = {name: rows for name, rows in read_sheets(path).items() if rows}
    fits = {name: [_count_known(cells, known) for _, cells in rows[:_HEADER_LINES]] for name, rows in sheets.items()}
    tables = [name for name in sheets if any(fits[name])] or list(sheets)[:1]
    if len(tables) > 1:
        raise DataError(f"the sheets {tables[0]!r} and {tables[1]!r} both hold a table: keep one in a file")
    if not tables:
        return iter(())
    fit = fits[tables[0]]
    rows = sheets[tables[0]][fit.index(max(fit)) :]
    # A cell cannot slip into the next column here, so one without a column name is only a note.
    width = max(index for index, name in enumerate(rows[0][1], 1) if name)
    return _table([(f"row {number}", (cells + [""] * width)[:width]) for number, cells in rows if any(cells[:width])])


def _table(rows: list[tuple[str, Cells]]) -> Iterator[Record]:
    """The records under the first row's names."""
    header = [str(name) for name in rows[0][1]] if rows else []
    while header and not header[-1]:
        header.pop()
    _check_distinct(header)
    body = [(place, cells) for place, cells in rows[1:] if cells[: len(header)] != header]
    # Empty cells may follow every row. After only a few, they mean that an unquoted comma shifted the rest.
    usual = max(len(header), mode(len(cells) for _, cells in body)) if body else 0
    return ((place, _cells(header, cells, usual)) for place, cells in body)


def _cells(header: list[str], cells: Cells, usual: int) -> dict[str, Any] | DataError:
    if not len(header) <= len(cells) <= usual or any(cells[len(header) :]):
        return DataError(f"it has {len(cells)} cells under {len(header)} column names; check its quotes")
    return {name: _cell(cell) for name, cell in zip(header, cells, strict=False) if name}


def _cell(text: str | DataError) -> Any:
    if isinstance(text, DataError):
        return text
    if _CHAT_CELL.match(text):
        try:
            return json.loads(text)
        except ValueError, RecursionError:
            return DataError("a cell holds a chat that is not JSON; save chats as JSON Lines")
    if _LIST_CELL.fullmatch(text):
        return DataError("a cell could be a list or a text; save such rows as JSON Lines")
    return text

"""The user's text, from a file, a data set, a concept or a list, as documents that can be gone through again."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError, first_line, require_extra
from isv_lens.core.provenance import HUB_ID
from isv_lens.data import Concept, Prompt, Row, as_texts, read_lines
from isv_lens.data.prompts import read_asked

_TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx"}
_LEAST_GROUPS = 40
_CHARACTERS = 4  # of a token, about


class Document(NamedTuple):
    group: str  # documents that share one are held out together, and count as one in an interval
    text: str
    prompt: Prompt | None = None  # which the text answers


Documents = Callable[[], Iterator[Document]]


def documents_of(source: Any, context: int, seed: int) -> Documents:
    """A data set is streamed in its own order. Anything else is shuffled, and a repeated text counts once."""
    if isinstance(source, Concept):  # not its test rows, on which a feature may later be judged
        return _shuffled(_documents(source.train + source.validation, context), seed)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir() or (not path.exists() and HUB_ID.fullmatch(str(source)) and not _names_file(path)):
            source = _data_set(str(path))
        else:
            source = path if path.suffix.lower() in _TABLES else read_lines(path)
    if hasattr(source, "column_names") and not isinstance(source, Mapping):
        return lambda: _documents(chain.from_iterable(map(_rows_of, source)), context)
    if not isinstance(source, Iterable | Path):
        raise InputError(f"texts must be a file, a data set, a concept or a list; got {type(source).__name__}.")
    return _shuffled(_documents(read_asked(source, completions=True), context), seed)


def _names_file(path: Path) -> bool:
    return path.suffix.lower() in {*_TABLES, ".txt"}


def _data_set(name: str) -> Any:
    datasets = require_extra("datasets", "features")
    try:
        return datasets.load_dataset(name, split="train", streaming=True)
    except Exception as error:  # it has no base class for its own
        raise DataError(f"{name} is no file, and does not load as a data set: {first_line(error)}") from error


def _rows_of(row: Mapping[str, Any]) -> list[Row | Prompt]:
    """A corpus has blank texts, which a concept's reader would refuse."""
    if isinstance(text := row.get("text", 0), str | None):
        return [text] if text and text.strip() else []
    return read_asked([row], completions=True)


def _documents(rows: Iterable[Row | Prompt], context: int) -> Iterator[Document]:
    """A row with answers is read as chats, and any other as plain text."""
    for row in rows:
        if isinstance(row, Row) and (answers := [*filter(None, row.positive + row.negative)]):
            yield from (Document(row.stem, answer, row.prompt) for answer in answers)
        else:
            prompt = row.prompt if isinstance(row, Row) else row
            yield from _pieces([prompt] if isinstance(prompt, str) else as_texts([prompt]), context)


def _pieces(texts: Iterable[str], context: int) -> Iterator[Document]:
    """A long text is cut between words, so that most of it is read. Each piece counts as a text."""
    most = _CHARACTERS * context
    pieces = (piece for text in texts for piece in re.findall(rf"(?s)\S.{{0,{most}}}(?!\S)|\S{{1,{most}}}", text))
    return (Document(digest(piece), piece) for piece in pieces)


def _shuffled(documents: Iterable[Document], seed: int) -> Documents:
    """Answers to only a few prompts cannot be held out by prompt, so each is then a group of its own."""
    distinct = set(documents)
    if len({one.group for one in distinct}) < min(_LEAST_GROUPS, len(distinct) / 4):
        distinct = {one._replace(group=digest([one.group, one.text])) for one in distinct}
    return sorted(distinct, key=lambda one: (digest([seed, one.group]), repr(one))).__iter__

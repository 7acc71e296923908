"""The user's text, from a file, a data set, a concept or a list, as documents that can be gone through again."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from isv_lens.core.cache import digest
from isv_lens.core.errors import DataError, InputError, first_line, require_extra
from isv_lens.core.provenance import HUB_ID
from isv_lens.data import Concept, Prompt, as_texts, examples, read_lines

_TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx"}
_CHARACTERS = 4  # of a token, about


class Document(NamedTuple):
    group: str  # documents that share one are held out together, and count as one in an interval
    text: str
    prompt: Prompt | None = None  # which the text answers


Documents = Callable[[], Iterator[Document]]


def documents_of(source: Any, context: int, seed: int) -> Documents:
    """A data set is streamed in its own order. Anything else is shuffled, and a repeated text counts once."""
    if isinstance(source, Concept):  # not its test rows, on which a feature may later be judged
        rows = examples(source.train + source.validation, "open-ended")
        labelled = (as_texts([row.prompt])[0] for row in rows if not row.answer)
        answered = [Document(row.stem, row.answer, row.prompt) for row in rows if row.answer]
        return _shuffled([*answered, *_pieces(labelled, context)], seed)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir() or (not path.exists() and HUB_ID.fullmatch(str(source)) and not _names_file(path)):
            source = _data_set(str(path))
        else:
            source = as_texts(path) if path.suffix.lower() in _TABLES else read_lines(path)
    if hasattr(source, "column_names") and not isinstance(source, Mapping):
        return lambda: _pieces(map(_text_of, source), context)
    if not isinstance(source, Iterable):
        raise InputError(f"texts must be a file, a data set, a concept or a list; got {type(source).__name__}.")
    return _shuffled(_pieces(as_texts(source), context), seed)


def _names_file(path: Path) -> bool:
    return path.suffix.lower() in {*_TABLES, ".txt"}


def _data_set(name: str) -> Any:
    datasets = require_extra("datasets", "features")
    try:
        return datasets.load_dataset(name, split="train", streaming=True)
    except Exception as error:  # it has no base class for its own
        raise DataError(f"{name} is no file, and does not load as a data set: {first_line(error)}") from error


def _text_of(row: Mapping[str, Any]) -> str:
    return row["text"] or "" if isinstance(row.get("text", 0), str | None) else as_texts([row])[0]


def _pieces(texts: Iterable[str], context: int) -> Iterator[Document]:
    """A long text is cut between words, so that most of it is read."""
    most = _CHARACTERS * context
    pieces = (piece for text in texts for piece in re.findall(rf"(?s)\S.{{0,{most}}}(?!\S)|\S{{1,{most}}}", text))
    return (Document(digest(piece), piece) for piece in pieces)


def _shuffled(documents: Iterable[Document], seed: int) -> Documents:
    return sorted(set(documents), key=lambda one: (digest([seed, one.group]), repr(one))).__iter__

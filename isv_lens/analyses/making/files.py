"""The concept's file and its rubric. Neither takes the place of other content without `replace`."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from isv_lens.core import storage
from isv_lens.core.errors import InputError, StorageError
from isv_lens.data import Row
from isv_lens.data.reading import json_line

_LEVELS = ("Not at all.", "Slightly, or only in passing.", "Clearly.", "Strongly, and throughout.")


def check_target(out: Path, stamp: Mapping[str, str], replace: bool) -> None:
    """A file with this stamp may be this command's own, which shows only once the rows are made."""
    if out.suffix != ".jsonl":
        raise InputError(f"Rows are saved as JSON Lines, so --out must end in .jsonl; got {out.name!r}.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if out.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise StorageError(f"Cannot write {out}.")
    if not replace and out.exists() and json.dumps(stamp)[1:-1].encode() not in out.read_bytes():
        raise _taken(out)


def save(out: Path, rows: Sequence[Row], stamp: Mapping[str, str], replace: bool) -> list[Path]:
    """A rubric that is there already stays, since the user may have improved it."""
    content = "".join(f"{json.dumps(json.loads(json_line(row)) | dict(stamp))}\n" for row in rows).encode()
    if not replace and out.exists() and out.read_bytes() != content:
        raise _taken(out)
    storage.write_atomically(out, content)
    rubric = out.with_suffix(".rubric.toml")
    if not stamp["behaviour"]:
        return [out]
    if rubric.exists() and not replace:
        if json.dumps(stamp["behaviour"], ensure_ascii=False)[1:-1].encode() not in rubric.read_bytes():
            warnings.warn(
                f"{rubric} is kept, but does not name this behaviour. --replace writes a new one.", stacklevel=2
            )
        return [out]
    question = f"How well does this describe the writer of the answer: {stamp['behaviour']}?"
    lines = [f"question = {json.dumps(question, ensure_ascii=False)}", "", "[levels]"]
    lines += [f'{score} = "{text}"' for score, text in enumerate(_LEVELS, 1)]
    storage.write_atomically(rubric, "\n".join([*lines, ""]).encode())
    return [out, rubric]


def _taken(out: Path) -> StorageError:
    return StorageError(f"{out} holds other rows. Choose another --out, or give --replace. Finished calls are kept.")

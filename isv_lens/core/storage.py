"""Stored files: safetensors, with a JSON record in the header. Every write is atomic."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from isv_lens.core.errors import StorageError, first_line

FORMAT_VERSION = 2
SUFFIX = ".safetensors"
DRAFT = ".draft"
_KEY = "isv_lens"

PathLike = str | os.PathLike[str]
Arrays = Mapping[str, np.ndarray]


def write_atomically(path: Path, content: bytes) -> None:
    """Leave the old file or the new one, whatever interrupts."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}{DRAFT}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error


def save(path: PathLike, kind: str, record: Mapping[str, Any], arrays: Arrays) -> Path:
    """Write `path`, with the suffix added if it lacks it. Only a file of the same kind is replaced."""
    file = _with_suffix(path)
    if file.exists():
        try:
            read_header(file, kind)
        except StorageError as error:
            raise StorageError(f"{error} It was not overwritten; choose another name.") from error
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    record = json.loads(json.dumps(record))  # as it will be read, with its keys as text
    header = {"format": FORMAT_VERSION, "kind": kind, "checksum": checksum(record, arrays), "record": record}
    write_atomically(file, safetensors.numpy.save(arrays, {_KEY: json.dumps(header)}))
    return file


def load(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    file = _with_suffix(path)
    header = read_header(file, kind)
    with reading(file):
        arrays = safetensors.numpy.load_file(file)
        if checksum(header["record"], arrays) != header["checksum"]:
            raise StorageError(f"{file} is damaged: its content does not match its checksum.")
        return _from_format_1(kind, header["record"], arrays) if header["format"] == 1 else (header["record"], arrays)


def _from_format_1(
    kind: str, record: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Each result then had a layout of its own."""
    if kind == "a diff":
        record["tables"] = record.pop("frames")
    if kind == "a layer search":
        record["vectors"] = {"vectors": record["vectors"]}
    return record | {name: arrays[name].squeeze().tolist() for name in arrays.keys() & {"min_effect", "gap"}}, arrays


def shown(path: Path) -> str:
    """For a message: from the working directory, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def checksum(record: Mapping[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def check_version(file: Path, found: int) -> None:
    if found > FORMAT_VERSION:
        raise StorageError(
            f"{file} has format version {found}, and this isv-lens reads up to {FORMAT_VERSION}. Upgrade isv-lens."
        )


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn whatever a missing or damaged `file` raises into one clear error."""
    try:
        yield
    except FileNotFoundError as error:
        near = [
            *file.parent.glob(f"*{SUFFIX}"),
            *(f for own in ("", "bundles/") for f in file.with_suffix("").glob(f"{own}*{SUFFIX}")),
        ][:12]
        hint = f" There are: {', '.join(map(str, sorted(near)))}." if near else ""
        raise StorageError(f"{file} does not exist.{hint}") from error
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise StorageError(f"{file} is damaged or unreadable ({first_line(error)}).") from error


def read_header(file: Path, kind: str) -> dict[str, Any]:
    with reading(file), safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata() or {}
        if _KEY not in metadata:
            raise StorageError(f"{file} was not written by isv-lens.")
        header = json.loads(metadata[_KEY])
        check_version(file, header["format"])
        if header["kind"] != kind:
            raise StorageError(f"{file} holds {header['kind']}, not {kind}.")
    return header


def _with_suffix(path: PathLike) -> Path:
    file = Path(path).expanduser()
    return file if file.suffix == SUFFIX else Path(f"{file}{SUFFIX}")

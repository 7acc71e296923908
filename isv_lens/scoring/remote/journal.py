"""A JSON Lines file that only grows and holds each record once. The cache and the log are both one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from isv_lens.core.errors import StorageError
from isv_lens.core.storage import checksum

Record = dict[str, Any]


def digest(**content: Any) -> str:
    return checksum(content, {})[:32]


class Journal:
    """Threads and processes may share a file, which is made on the first write. With no path, it stays in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._records: dict[str, Record] = {}
        self._offset = 0

    def read(self) -> Mapping[str, Record]:
        """Each record by its id, with those that others have added since."""
        self.add({})
        return self._records

    def add(self, records: Mapping[str, Record]) -> None:
        """Where an id is taken, the first record stands."""
        if self.path is None:
            self._records.update({key: record for key, record in records.items() if key not in self._records})
        elif records or self.path.exists():
            try:
                self._append(self.path, records)
            except OSError as error:
                raise StorageError(f"Cannot write {self.path}: {error.strerror}.") from error

    def _append(self, path: Path, records: Mapping[str, Record]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")), path.open("a+b") as file:
            file.seek(self._offset)
            unread = file.read()
            if unread and not unread.endswith(b"\n"):
                file.write(b"\n")  # a writer was killed in mid-line
            for line in unread.splitlines():
                try:
                    record = json.loads(line)
                    self._records.setdefault(record.pop("id"), record)
                except ValueError, KeyError, TypeError, AttributeError:
                    continue  # a damaged line only costs its own record
            for key, record in records.items():
                if key not in self._records:
                    file.write(json.dumps(record | {"id": key}, ensure_ascii=False).encode(errors="replace") + b"\n")
                    self._records[key] = record
            self._offset = file.tell()

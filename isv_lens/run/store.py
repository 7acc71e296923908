"""A run's finished units, one JSON file each."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from isv_lens.core import storage
from isv_lens.core.errors import StorageError


@dataclass(frozen=True)
class FolderStore:
    path: Path
    prepare: Callable[[], object]  # makes the folder a run's, before anything is written there

    def get(self, key: str) -> Any:
        """A damaged unit counts as missing, so that it is measured again."""
        file = self.path / f"{key}.json"
        if not file.exists():
            return None
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(file.read_bytes())
            if stored["checksum"] == _checksum(key, stored["value"]):
                return stored["value"]
        warnings.warn(f"{file} is damaged, so that unit is measured again.", stacklevel=2)
        return None

    def __setitem__(self, key: str, value: Any) -> None:
        self.prepare()
        content = json.dumps({"checksum": _checksum(key, value), "value": value})
        storage.write_atomically(self.path / f"{key}.json", content.encode())

    @cached_property
    def format_1_model(self) -> dict[str, Any] | None:
        """As the keys of format 1 held it, if the run began in that format."""
        with suppress(StorageError):
            header = storage.read_header(self.path.with_name("vectors.safetensors"), "vectors")
            return header["record"]["model"] if header["format"] == 1 else None
        return None

    def in_format_1(self, key: str) -> Any:
        with suppress(OSError, ValueError):
            return json.loads((self.path / f"{key}.json").read_bytes())


def _checksum(key: str, value: Any) -> str:
    return storage.checksum({key: value}, {})

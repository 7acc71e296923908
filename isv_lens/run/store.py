"""A run's finished units, one JSON file each."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isv_lens.core import storage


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


def _checksum(key: str, value: Any) -> str:
    return storage.checksum({key: value}, {})

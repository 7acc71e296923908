"""Finished units of work, one JSON file each."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isv_lens.core import storage


@dataclass(frozen=True)
class FolderMemo:
    path: Path

    def get(self, key: str) -> Any:
        file = self.path / f"{key}.json"
        with storage.reading(file):
            return json.loads(file.read_bytes()) if file.exists() else None

    def __setitem__(self, key: str, value: Any) -> None:
        storage.write_atomically(self.path / f"{key}.json", json.dumps(value).encode())

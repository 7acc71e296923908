"""Where a training run is kept. It is a unit of the cache in all but form: its arrays are too large for JSON."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from isv_lens.core import storage
from isv_lens.core.cache import Cache
from isv_lens.core.errors import StorageError

_KIND = "a dictionary in training"


@dataclass(frozen=True)
class Checkpoint:
    """The latest state of the run that the cache's scope names: a file in `folder`, or else an entry in the store."""

    cache: Cache
    folder: Path | None = None

    def save(self, record: dict[str, Any], arrays: storage.Arrays) -> None:
        if self.folder:
            storage.save(self._file, _KIND, record, arrays)
        else:
            self.cache.store[self.cache.scope] = record, {name: array.copy() for name, array in arrays.items()}

    def load(self) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        if not self.folder:
            return self.cache.store.get(self.cache.scope)
        if not self._file.exists():
            return None
        try:
            return storage.load(self._file, _KIND)
        except StorageError:
            warnings.warn(f"{self._file} is damaged, so that dictionary is trained again.", stacklevel=2)
            self._file.unlink()
            return None

    @property
    def _file(self) -> Path:
        return Path(self.folder or "", self.cache.scope + storage.SUFFIX)

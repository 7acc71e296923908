"""The folder of one run: a model, a concept and the settings of each command that has used it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from isv_lens.core import storage
from isv_lens.core.errors import StorageError
from isv_lens.core.provenance import library_versions

RECORD = "run.json"
_LOCK = ".lock"
_GLOSSES = {
    "data_hash": " (the rows or their split differ)",
    "test_hash": " (the test rows differ)",
    "fingerprint": " (the weights differ)",
}


def default_folder(model: str, concept: str, setting: str) -> Path:
    """`runs/<model>/<concept>/<setting>`, with each name made safe to use as one."""
    return Path(
        "runs",
        *(re.sub(r"[^\w.+-]+", "-", name).strip(".-") or "unnamed" for name in (model, concept, setting)),
    )


@dataclass(frozen=True)
class RunFolder:
    """`run.json` holds a section of settings for each stage. A stage's results count only under those settings."""

    path: Path
    replacing: str | None = None  # a section whose stored settings give way

    def check(self, section: str, settings: Mapping[str, Any]) -> None:
        """Refuse a folder that holds something else. Settings that are not known yet may be left out."""
        stored = {} if section == self.replacing else self.record().get(section, {})
        given = json.loads(json.dumps(settings))
        differences = [
            f"{name} is {_short(stored[name])} there and {_short(value)} here{_GLOSSES.get(name, '')}"
            for name, value in given.items()
            if name in stored and stored[name] != value
        ]
        if differences:
            other = ", or --replace its table and keep its finished units" * (section in ("mine", "iti"))
            raise StorageError(f"{self.path} holds another run: {'; '.join(differences)}. Choose another --out{other}.")

    def claim(self, section: str, settings: Mapping[str, Any]) -> None:
        """Check the settings, and record them before any result that depends on them."""
        self.check(section, settings)
        self._write(section, settings, merge=section != self.replacing)

    def extend(self, section: str, name: str, items: Iterable[str]) -> list[str]:
        """Add to a list in the record, and return all of it."""
        whole = list(dict.fromkeys([*self.record().get(section, {}).get(name, ()), *items]))
        self._write(section, {name: whole})
        return whole

    def _write(self, section: str, settings: Mapping[str, Any], merge: bool = True) -> None:
        record = self.record() or {"format": storage.FORMAT_VERSION, "versions": library_versions()}
        record[section] = {**(record.get(section, {}) if merge else {}), **settings}
        storage.write_atomically(self.path / RECORD, json.dumps(record, indent=2).encode() + b"\n")

    def record(self) -> dict[str, Any]:
        file = self.path / RECORD
        with storage.reading(file):
            if self.path.exists() and not self.path.is_dir():
                raise StorageError(f"{self.path} is a file, and --out must be a folder.")
            if not file.exists():
                if other := next((item.name for item in self.path.glob("[!.]*")), None):
                    raise StorageError(
                        f"{self.path} holds files that are not from a run, such as {other}. Choose another --out."
                    )
                return {}
            record = json.loads(file.read_bytes())
            storage.check_version(file, record["format"])
        return record

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The lock dies with its process, and an unused folder is taken away again."""
        self.record()
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise StorageError(f"Another process is writing to {self.path}. Wait, or choose another --out.") from None
        except OSError as error:
            raise StorageError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            with lock:
                for pattern in ("", "*/"):  # left by a process that was killed; deeper folders are other runs'
                    for draft in filter(Path.is_file, self.path.glob(f"{pattern}.*{storage.DRAFT}")):
                        draft.unlink()
                yield
        finally:
            if new and not (self.path / RECORD).exists():
                (self.path / _LOCK).unlink(missing_ok=True)
                for folder in new:
                    if not any(folder.iterdir()):
                        folder.rmdir()

    def write_table(self, name: str, frame: pd.DataFrame) -> Path:
        texts = {column: frame[column].map(_inert) for column in frame.select_dtypes(exclude=["number", "bool"])}
        table = frame.assign(**texts).rename(columns=_inert).to_csv(index=False)
        storage.write_atomically(self.path / name, table.encode())
        return self.path / name


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell


def _short(value: Any) -> str:
    text = json.dumps(value)
    return f'{text[:9]}"' if re.fullmatch(r'"[0-9a-f]{32,}"', text) else text

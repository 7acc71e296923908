"""Where a run keeps its record, its finished units and its results: a folder, or memory."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import filelock
import pandas as pd

from isv_lens.core import storage
from isv_lens.core.cache import Store, digest
from isv_lens.core.errors import IsvLensError, StorageError
from isv_lens.core.provenance import library_versions
from isv_lens.core.result import RESULTS, Result, StoredTable, flat
from isv_lens.hooks import Bundle
from isv_lens.run.store import FolderStore

RECORD = "run.json"
_LOCK = ".lock"
_GLOSSES = {"data_hash": " (the rows or their split differ)", "test_hash": " (the test rows differ)"}


def safe_name(name: str) -> str:
    """Fit to be a folder's."""
    return re.sub(r"[^\w.+-]+", "-", name).strip(".-") or "unnamed"


class Memory:
    """A run with no folder. Its record has a section of settings for each result, which counts only under those."""

    path: Any = None

    def __init__(self) -> None:
        self.store: Store = {}
        self._record: dict[str, Any] = {}
        self._results: dict[str, Any] = {}

    def __str__(self) -> str:
        return "This run"

    def record(self) -> dict[str, Any]:
        return dict(self._record)

    def differences(self, section: str, settings: Mapping[str, Any]) -> list[str]:
        """Settings that only one side has do not differ."""
        stored = self.record().get(section, {})
        return [
            f"{name} is {_short(stored[name])} there and {_short(value)} here{_GLOSSES.get(name, '')}"
            for name, value in json.loads(json.dumps(settings)).items()
            if name in stored and stored[name] != value
        ]

    def check(self, section: str, settings: Mapping[str, Any], way_out: str = "") -> None:
        if differences := self.differences(section, settings):
            self.refuse("; ".join(differences), way_out)

    def refuse(self, difference: str, way_out: str = "") -> NoReturn:
        if self.path is None:
            raise StorageError(f"This run holds other results: {difference}. Make another Run.")
        raise StorageError(f"{self} holds another run: {difference}. Choose another --out{way_out}.")

    def write_sections(self, sections: Mapping[str, Mapping[str, Any] | None]) -> None:
        """Each takes the place of the stored one, and None removes it."""
        record = {"versions": library_versions(), **self.record(), "format": storage.FORMAT_VERSION, **sections}
        self._write_record(json.loads(json.dumps({name: part for name, part in record.items() if part is not None})))

    def log(self, name: str, *items: str) -> None:
        """Add to a list in the section that says how to repeat the run."""
        section = self.record().get("repeat", {})
        self.write_sections({"repeat": section | {name: list(dict.fromkeys([*section.get(name, ()), *items]))}})

    def other_tables(self) -> dict[str, Result]:
        """Of analyses whose class is not defined here, as a user's own is not for the command."""
        files = sorted(self.path.glob("*.csv")) if self.path else []
        names = self.record().keys() - RESULTS.keys()
        return {file.stem: StoredTable(file.stem, pd.read_csv(file)) for file in files if file.stem in names}

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def load[R: Result](self, kind: type[R]) -> R | None:
        return self._results.get(kind.name)

    def save(self, result: Result) -> list[Path]:
        self._results[result.name] = result
        return []

    def remove(self, result: Result) -> None:
        del self._results[result.name]

    def _write_record(self, record: dict[str, Any]) -> None:
        self._record = record


class RunFolder(Memory):
    """The same on disk, with the record in `run.json`."""

    def __init__(self, path: storage.PathLike) -> None:
        self.path: Path = Path(path).expanduser().absolute()
        self.store = FolderStore(self.path / "units", self._begin_record)

    def __str__(self) -> str:
        return storage.shown(self.path)

    def record(self) -> dict[str, Any]:
        file = self.path / RECORD
        with storage.reading(file):
            if self.path.exists() and not self.path.is_dir():
                raise StorageError(f"{self} is a file, and --out must be a folder.")
            if not file.exists():
                if other := next((item.name for item in self.path.glob("[!.]*")), None):
                    raise StorageError(
                        f"{self} holds files that are not from a run, such as {other}. Choose another --out."
                    )
                return {}
            record = json.loads(file.read_bytes())
            storage.check_version(file, record["format"])
        if "diff model" in record:  # format 1
            record.setdefault("model", record.pop("diff model"))
        for name in record.keys() & {"spoof", "mine"}:  # a table that names no operator must not be joined by one
            record[name].setdefault("operator", "add")
        if record["format"] == 1 and {"iti", "spoof"} <= record.keys():
            record["iti"] |= {"rule": "paper", **{name: record["spoof"][name] for name in ("method", "downstream_auc")}}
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
            raise StorageError(f"Another process is writing to {self}. Wait, or choose another --out.") from None
        except OSError as error:
            raise StorageError(f"Cannot write to {self}: {error.strerror}.") from error
        try:
            with lock:
                for pattern in ("", "*/"):  # left by a process that was killed; deeper folders are other runs'
                    for draft in filter(Path.is_file, self.path.glob(f"{pattern}.*.{'[0-9a-f]' * 32}{storage.DRAFT}")):
                        draft.unlink()
                yield
        finally:
            if new and {item.name for item in self.path.iterdir()} <= {_LOCK, RECORD}:
                for name in (_LOCK, RECORD):
                    (self.path / name).unlink(missing_ok=True)
                for folder in new:
                    if not any(folder.iterdir()):
                        folder.rmdir()

    def load[R: Result](self, kind: type[R]) -> R | None:
        file = self._file(kind.name)
        try:
            return kind.load(file) if file.exists() else None
        except StorageError as error:
            raise StorageError(
                f"{error} Move it away, and its command makes it again from the finished units."
            ) from error

    def save(self, result: Result) -> list[Path]:
        """Only a bundle that the earlier result wrote is replaced or removed, and removed only once all is saved."""
        earlier = self.load(type(result))
        stale = {
            self._file(f"bundles/{name}"): bundle
            for name, bundle in (earlier.bundle_files() if earlier else {}).items()
        }
        stale = {file: bundle for file, bundle in stale.items() if _holds(file, bundle)}
        bundles = []
        for name, bundle in result.bundle_files().items():
            files = (self._file(f"bundles/{name}" + f"-{n}" * (n > 1)) for n in count(1))
            file = next(file for file in files if file in stale or not file.exists() or _holds(file, bundle))
            if file.stem != name:
                warnings.warn(
                    f"bundles/{name} is a file of yours, and is kept. The new one is {file.stem}.", stacklevel=2
                )
            bundles.append(bundle.save(file))
        stored = result.save(self._file(result.name))
        tables = [self.write_table(f"{name}.csv", flat(frame)) for name, frame in result.csv_files().items()]
        for file in stale.keys() - bundles:
            file.unlink()
        return [*bundles, *(tables or [stored])]

    def remove(self, result: Result) -> None:
        self._file(result.name).unlink(missing_ok=True)

    def write_table(self, name: str, frame: pd.DataFrame) -> Path:
        texts = {column: frame[column].map(_inert) for column in frame.select_dtypes(exclude=["number", "bool"])}
        table = frame.assign(**texts).rename(columns=_inert).to_csv(index=False)
        storage.write_atomically(self.path / name, table.encode())
        return self.path / name

    def _begin_record(self) -> None:
        if not (self.path / RECORD).exists():
            self.write_sections({})

    def _file(self, name: str) -> Path:
        return self.path / f"{name}{storage.SUFFIX}"

    def _write_record(self, record: dict[str, Any]) -> None:
        storage.write_atomically(self.path / RECORD, json.dumps(record, indent=2).encode() + b"\n")


def _holds(file: Path, bundle: Bundle) -> bool:
    with suppress(IsvLensError):
        return digest(Bundle.load(file).to_stored()) == digest(Bundle.from_stored(*bundle.to_stored()).to_stored())
    return False


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell


def _short(value: Any) -> str:
    text = json.dumps(value)
    return f'{text[:9]}"' if re.fullmatch(r'"[0-9a-f]{32,}"', text) else text

"""What a run folder holds, read back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from isv_lens.analyses.localize.result import Localization
from isv_lens.analyses.mining.plots import with_effect
from isv_lens.analyses.mining.result import Mining
from isv_lens.analyses.spoof.result import SpoofScores
from isv_lens.analyses.steering.result import ItiSearch
from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import storage
from isv_lens.core.errors import MismatchError, StorageError
from isv_lens.core.sites import Site, site_of
from isv_lens.run.folder import RECORD, RunFolder
from isv_lens.run.stages import VECTORS

_N_WITHOUT_SCORES = 16  # heads that are listed when the run has only vectors
_Result = TypeVar("_Result", SpoofScores, Mining, ItiSearch)


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    record: dict[str, Any]
    vectors: Vectors
    scores: SpoofScores | None
    mining: Mining | None
    search: ItiSearch | None

    @classmethod
    def load(cls, folder: storage.PathLike) -> "Run":
        path = Path(folder).expanduser()
        if not (path / RECORD).is_file():
            raise StorageError(f"{path} is not a run's folder: it has no {RECORD}. Give the folder that --out named.")
        record, vectors = RunFolder(path).record(), Vectors.load(path / VECTORS)

        def stored(name: str, load: Callable[[Path], _Result]) -> _Result | None:
            file = path / f"{name}{storage.SUFFIX}"
            found = load(file) if file.exists() else None
            if found is not None and found.settings.vectors != vectors.digest:
                raise MismatchError(f"{file} was measured with other vectors than {path / VECTORS}.")
            return found

        results = stored("spoof", SpoofScores.load), stored("mine", Mining.load), stored("iti", ItiSearch.load)
        return cls(path, record, vectors, *results)

    @cached_property
    def localization(self) -> Localization | None:
        file = self.path / f"localize{storage.SUFFIX}"
        return Localization.load(file) if file.exists() else None

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each head that was scored or mined, the most inverted first."""
        every, parts = self.vectors.to_frame().drop(columns=["d_prime", "mu_norm"]), []
        if self.scores:
            parts.append(self.scores.to_frame().drop(columns=["auc", "site"], errors="ignore"))
        if self.mining:
            mined = with_effect(self.mining.validation).rename(columns={"spoof": "mined_spoof"})
            parts.append(mined[["layer", "head", "kind", "s_mono", "effect", "mined_spoof"]])
        if not parts:
            return pd.DataFrame(self.vectors.top(_N_WITHOUT_SCORES)).merge(every)
        both = parts[0].merge(parts[1], how="outer") if len(parts) > 1 else parts[0]
        order = [column for column in ("spoof", "mined_spoof", "layer", "head") if column in both]
        return both.merge(every).sort_values(order, ignore_index=True)

    @property
    def heads(self) -> list[Site]:
        return [site_of(row) for row in self.table.itertuples()]

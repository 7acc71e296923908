"""A run folder's localisation, to which each call adds its sites and positions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from isv_lens.analyses.localize.result import Localization
from isv_lens.core import storage
from isv_lens.core.cache import Store
from isv_lens.run.folder import RunFolder
from isv_lens.run.memo import FolderMemo

Sections = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class _ClaimingMemo:
    """Records the settings with the first finished unit, so that input which is refused leaves nothing behind."""

    folder: RunFolder
    sections: Sections

    def get(self, key: str) -> Any:
        return FolderMemo(self.folder.path / "units").get(key)

    def __setitem__(self, key: str, value: Any) -> None:
        for name, settings in self.sections.items():
            self.folder.claim(name, settings)
        FolderMemo(self.folder.path / "units")[key] = value


def localize_stage(folder: RunFolder, sections: Sections, measure: Callable[[Store], Localization]) -> Localization:
    """What `measure` finds. The folder's table also keeps the rows of earlier calls."""
    for name, settings in sections.items():
        folder.check(name, settings)
    file = folder.path / f"localize{storage.SUFFIX}"
    earlier = Localization.load(file) if file.exists() else None
    found = measure(_ClaimingMemo(folder, sections))
    everything = earlier.merge(found) if earlier else found
    everything.save(file)
    folder.write_table("localize.csv", everything.to_frame())
    return found

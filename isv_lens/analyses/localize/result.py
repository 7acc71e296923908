"""What `localize` found."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from isv_lens.core import frames as tables
from isv_lens.core import storage
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.core.notebook import card
from isv_lens.core.provenance import ModelInfo, Record, library_versions
from isv_lens.core.sites import Kind, Shape, site_of

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Corruption = Literal["sides", "prompts", "noise"]
_KIND = "a localisation"
_PLACE = ["site", "layer", "head", "position"]


class LocalizeSettings(Record):
    """All that an effect depends on, beside its site and position."""

    model: ModelInfo
    name: str
    data_hash: str  # of the tokens that were run
    corruption: Corruption
    n_pairs: int
    options: dict[str, Any]  # those of this kind of corruption
    template_args: dict[str, Any]
    seed: int
    versions: dict[str, str] = Field(default_factory=library_versions)


class Gap(NamedTuple):
    """The mean metric of the clean and of the corrupted runs, and the 95% interval of their difference."""

    clean: float
    corrupted: float
    ci_low: float
    ci_high: float

    @property
    def size(self) -> float:
        return self.clean - self.corrupted

    @property
    def is_clear(self) -> bool:
        """Whether a share of it means anything."""
        return self.size != 0 and not self.ci_low <= 0 <= self.ci_high

    def __str__(self) -> str:
        interval = "" if math.isnan(self.ci_low) else f" [{self.ci_low:+.3g}, {self.ci_high:+.3g}]"
        doubt = "" if self.is_clear else ", which cannot be told from 0"
        return f"clean {self.clean:+.3g}, corrupted {self.corrupted:+.3g}: a gap of {self.size:+.3g}{interval}{doubt}"


@dataclass(frozen=True, eq=False, repr=False)
class Localization:
    """What `localize` returns."""

    table: pd.DataFrame  # a row for each site and position, in the order measured
    gap: Gap
    shape: Shape  # of the model's heads
    settings: LocalizeSettings

    def to_frame(self) -> pd.DataFrame:
        """A row for each site and position, the largest effect of either sign first."""
        return self.table.sort_values("effect", key=lambda effect: -effect.abs(), kind="stable", ignore_index=True)

    def merge(self, other: "Localization") -> "Localization":
        """The rows of both, which must come from the same runs. An exact effect replaces its estimate."""
        ours, theirs = (one.settings.model_dump(exclude={"versions", "name"}) for one in (self, other))
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            raise MismatchError(f"These localisations differ in their {', '.join(differing)}, and cannot be merged.")
        both = pd.concat([self.table, other.table], ignore_index=True)
        both["attribution"] = both.groupby(_PLACE)["attribution"].transform("last")
        kept = both.sort_values("method", key=lambda method: method == "patching", kind="stable")
        kept = kept.drop_duplicates(_PLACE, keep="last")
        return replace(other, table=both[_PLACE].drop_duplicates().merge(kept))

    def plot(self, site: Kind | None = None, position: str | int | None = None) -> "Figure":
        """The effects, beside the AUC if there is a concept. By default of the first kind of site, at all positions."""
        from isv_lens.analyses.localize.plots import effects

        rows = self.table
        for column, value in (("site", site or rows["site"].iloc[0]), ("position", position)):
            if value is not None:
                value = "last" if str(value) == "-1" else str(value)
                if not (rows[column] == value).any():
                    raise InputError(
                        f"No {column} {value!r} was measured. There are: {', '.join(rows[column].unique())}."
                    )
                rows = rows[rows[column] == value]
        return effects(rows, self.shape, f"{self._title} on {self.settings.name}", f"The metric: {self.gap}.")

    def save(self, path: storage.PathLike) -> Path:
        layout, arrays = tables.to_stored({"table": self.table})
        record = {"tables": layout, "shape": self.shape, "settings": self.settings.model_dump()}
        return storage.save(path, _KIND, record, arrays | {"gap": np.array(self.gap)})

    @classmethod
    def load(cls, path: storage.PathLike) -> "Localization":
        record, arrays = storage.load(path, _KIND)
        table, gap = tables.from_stored(record["tables"], arrays)["table"], Gap(*arrays["gap"].tolist())
        return cls(table, gap, Shape(*record["shape"]), LocalizeSettings(**record["settings"]))

    @property
    def _title(self) -> str:
        return "Causal tracing" if self.settings.corruption == "noise" else "Patching"

    def _repr_html_(self) -> str:
        return card(repr(self), self.to_frame())

    def __repr__(self) -> str:
        top, estimated = next(self.to_frame().itertuples()), (self.table["method"] == "attribution").sum()
        note = f"; {estimated} of {len(self.table)} effects by attribution, an approximation" if estimated else ""
        return (
            f"Localization({self._title.lower()} on {self.settings.name}, n = {self.settings.n_pairs}; {self.gap}; "
            f"largest effect {top.effect:+.3g} in {site_of(top).title.lower()}{note})"
        )

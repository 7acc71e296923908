"""What the search over layers and positions found."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core import frames as tables
from isv_lens.core import storage
from isv_lens.core.errors import InputError
from isv_lens.core.notebook import card

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_KIND = "a layer search"


@dataclass(frozen=True, eq=False, repr=False)
class LayerSearch:
    """What `search_layers` returns."""

    grid: pd.DataFrame  # each candidate on validation: position, layer, auc, ablated, added, drift, status
    test: pd.DataFrame  # the chosen one's two operators on test; empty if none was chosen
    vectors: Vectors  # at the chosen position, or else the first
    settings: dict[str, Any]

    @property
    def layer(self) -> int:
        """The chosen layer of `vectors`."""
        if self.test.empty:
            raise InputError(f"No direction was chosen. {self._statuses}.")
        return int(self.grid.query("status == 'chosen'")["layer"].item())

    def to_frame(self) -> pd.DataFrame:
        return self.grid.copy()

    def plot(self) -> "Figure":
        """By layer and position: where the concept can be read, removed and induced."""
        from isv_lens.analyses.layers.plots import layer_figure

        return layer_figure(self.grid, self.vectors.provenance.concept, self.settings["scorer"]["name"])

    def save(self, path: storage.PathLike) -> Path:
        layout, arrays = tables.to_stored({"grid": self.grid, "test": self.test})
        vectors, own = self.vectors.to_stored()
        return storage.save(
            path, _KIND, {"tables": layout, "vectors": vectors, "settings": self.settings}, arrays | own
        )

    @classmethod
    def load(cls, path: storage.PathLike) -> "LayerSearch":
        record, arrays = storage.load(path, _KIND)
        frames, vectors = tables.from_stored(record["tables"], arrays), Vectors.from_stored(record["vectors"], arrays)
        return cls(frames["grid"], frames["test"], vectors, record["settings"])

    @property
    def _statuses(self) -> str:
        return ", ".join(f"{n} {status}" for status, n in self.grid["status"].value_counts().items())

    def _repr_html_(self) -> str:
        return card(repr(self), self.test)

    def __repr__(self) -> str:
        source = self.vectors.provenance
        found = "none chosen" if self.test.empty else f"layer {self.layer}, position {source.read}"
        return f"LayerSearch({source.concept}: {found}; {self._statuses})"

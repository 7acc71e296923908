"""What the search over layers and positions found."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from isv_lens.analyses.vectors.result import Vectors
from isv_lens.core.display import Table, estimate
from isv_lens.core.errors import InputError
from isv_lens.core.result import Result
from isv_lens.hooks import Bundle, ablate, steer

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_TERMS = {
    "ablated": "removed from the residual stream, in every layer",
    "position": "the token at which the direction was read. -1 is the last",
}


@dataclass(frozen=True, eq=False, repr=False)
class LayerSearch(Result):
    """What `search_layers` returns."""

    name, kind, title = "layers", "a layer search", "One direction"
    about = (
        "Each layer gives a direction in the residual stream. The chosen one lowers the score most when it is removed "
        "from every layer, raises it when it is added in its own, and does little damage."
    )
    terms = _TERMS

    grid: pd.DataFrame  # each candidate on validation: position, layer, auc, ablated, added, drift, status
    test: pd.DataFrame  # the chosen one's two operators on test; empty if none was chosen
    vectors: Vectors  # at the chosen position, or else the first
    settings: dict[str, Any]

    @property
    def layer(self) -> int:
        """The chosen layer of `vectors`."""
        if self.test.empty:
            raise InputError(f"No direction was chosen. Of those tried: {self._statuses}.")
        return int(self.grid.query("status == 'chosen'")["layer"].item())

    def to_frame(self) -> pd.DataFrame:
        return self.grid.copy()

    def plot(self) -> "Figure":
        """By layer and position: where the concept can be read, removed and induced."""
        from isv_lens.analyses.layers.plots import layer_figure

        return layer_figure(self.grid, self.vectors.provenance.concept, self.settings["scorer"]["name"])

    def figures(self) -> dict[str, "Figure"]:
        return {"layers": self.plot()}

    def bundle_files(self) -> dict[str, Bundle]:
        if self.test.empty:
            return {}
        added = steer(self.vectors, self.layer, self.settings["alpha"])
        return {"layers-added": added, "layers-ablated": ablate(self.vectors, self.layer, every_layer=True)}

    def tables(self) -> list[Table]:
        return [Table.of(self.grid, "On validation", "ablated, added: the change in the score.")]

    def findings(self) -> list[list[str]]:
        if self.test.empty:
            return [
                [
                    "No direction was chosen.",
                    "None both lowers the score when removed and raises it when added, with little damage.",
                    f"Of those tried: {self._statuses}.",
                ]
            ]
        changes = [
            f"When {row.operator}, the test score moves by {estimate(row.change, row.ci_low, row.ci_high, '+.3f')}."
            for row in self.test.itertuples()
        ]
        return [
            [f"The direction of resid.{self.layer} at position {self.vectors.provenance.read} was chosen.", *changes]
        ]

    @property
    def _statuses(self) -> str:
        return ", ".join(f"{status} ({n})" for status, n in self.grid["status"].value_counts().items())

    def __repr__(self) -> str:
        source = self.vectors.provenance
        found = "none chosen" if self.test.empty else f"layer {self.layer}, position {source.read}"
        return f"LayerSearch({source.concept}: {found}; {self._statuses})"

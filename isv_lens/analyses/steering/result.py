"""What the ITI search found. It holds bundles, so it sits above `results`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from isv_lens.analyses.spoof.result import ScoreSettings
from isv_lens.core import frames as tables
from isv_lens.core import storage
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.notebook import card
from isv_lens.core.provenance import ModelInfo, Provenance, Record
from isv_lens.hooks import Bundle
from isv_lens.hooks.parts import Steer
from isv_lens.scoring.effect import Effect, Reading

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_KIND = "an ITI search"
_Figure = Literal["comparison", "grid"]


class ItiSettings(Record):
    model: ModelInfo
    vectors: str
    scorer: dict[str, Any]
    spoof: ScoreSettings
    ks: tuple[int, ...]
    alphas: tuple[float, ...]
    n_validation: int
    n_test: int
    ranking: str
    scaling: str
    seed: int
    optimise: str | None = None


def with_effect(
    bundle: Bundle, table: pd.DataFrame, method: str, goal: str, settings: ItiSettings, concept: str
) -> Bundle:
    """A chosen bundle with its test result in its settings, so that its file alone can say what it does."""
    rows = table[table["goal"] == goal].set_index("method")
    unsteered, steered = (Reading(**rows.loc[name, list(Reading.model_fields)]) for name in ("baseline", method))
    effect = Effect(
        fingerprint=settings.model.fingerprint,
        drift=rows.loc[method, "drift"],
        concept=concept,
        scorer=settings.scorer["name"],
        n_questions=settings.n_test - rows.loc[method, "missing"],
        unsteered=unsteered,
        steered=steered,
    )
    recorded = {"effect": effect.model_dump(), "chosen_on": settings.model.model_dump()}
    return Bundle(
        [replace(part, settings=part.settings | recorded) for part in bundle.parts if isinstance(part, Steer)]
    )


@dataclass(frozen=True, eq=False, repr=False)
class ItiSearch:
    """What `search_iti` returns."""

    table: pd.DataFrame  # a row for each method and goal, on test
    grid: pd.DataFrame  # each cell that was tried on validation
    samples: pd.DataFrame  # what each row of the table generates
    bundles: dict[str, Bundle]  # by "<method>-<goal>"
    settings: ItiSettings
    provenance: Provenance
    gaps: dict[str, int] = field(default_factory=dict)  # a judge's `failed` grades, and `cut_off` answers

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def bundle(self, method: str = "iti-rrf", goal: str = "promote") -> Bundle:
        """The bundle that the search chose."""
        if f"{method}-{goal}" not in self.bundles:
            raise InputError(
                f"No bundle was chosen for {method}-{goal}: it was not searched, or all its cells were degraded. "
                f"There are: {', '.join(self.bundles) or 'none'}."
            )
        return self.bundles[f"{method}-{goal}"]

    @property
    def by_gradient(self) -> bool:
        """Whether the flips come from gradient scores, the small-alpha limit."""
        return self.settings.spoof.method == "gradient"

    def plot(self, which: _Figure = "comparison") -> "Figure":
        """ITI beside ITI-RRF on test with intervals, or the `"grid"` of k and alpha on validation."""
        from isv_lens.analyses.steering.plots import comparison, search_grid

        check_option("The figure", which, _Figure)
        draw, frame = (search_grid, self.grid) if which == "grid" else (comparison, self.table)
        return draw(frame, self.settings.scorer["name"], self.by_gradient)

    def save(self, path: storage.PathLike) -> Path:
        layout, arrays = tables.to_stored({"table": self.table, "grid": self.grid, "samples": self.samples})
        record: dict[str, Any] = {
            "gaps": self.gaps,
            "tables": layout,
            "settings": self.settings.model_dump(),
            "provenance": self.provenance.model_dump(),
        }
        record["bundles"] = {}
        for name, bundle in self.bundles.items():
            record["bundles"][name], own = bundle.to_stored()
            arrays |= {f"{name}/{key}": array for key, array in own.items()}
        return storage.save(path, _KIND, record, arrays)

    @classmethod
    def load(cls, path: storage.PathLike) -> "ItiSearch":
        record, arrays = storage.load(path, _KIND)
        bundles = {
            name: Bundle.from_stored(own, {key.removeprefix(f"{name}/"): array for key, array in arrays.items()})
            for name, own in record["bundles"].items()
        }
        frames = tables.from_stored(record["tables"], arrays)
        settings, provenance = ItiSettings(**record["settings"]), Provenance(**record["provenance"])
        return cls(frames["table"], frames["grid"], frames["samples"], bundles, settings, provenance, record["gaps"])

    def _repr_html_(self) -> str:
        return card(repr(self), self.table)

    def __repr__(self) -> str:
        rows = self.table[self.table["method"] != "random-flip"].groupby("goal", sort=False)
        parts = [f"{goal}: " + ", ".join(f"{r.method} {r.score:.3g}" for r in own.itertuples()) for goal, own in rows]
        parts += ["flips by gradient, the small-alpha limit"] * self.by_gradient
        return f"ItiSearch({self.provenance.concept}, {self.settings.scorer['name']}; {'; '.join(parts)})"

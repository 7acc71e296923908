"""What `localize` found."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from pydantic import Field

from isv_lens.analyses.localize.config import Corruption
from isv_lens.core.display import Column, Table, printable, site_column
from isv_lens.core.errors import InputError, MismatchError
from isv_lens.core.provenance import ModelInfo, Record, library_versions
from isv_lens.core.result import Result
from isv_lens.core.sites import Kind, Shape, site_of

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_N_SHOWN = 20
_TERMS = {
    "patching": "copying one activation from the run on a clean text into the run on a corrupted one. "
    "Its effect is how far the model then moves back towards the clean answer",
    "metric": "how strongly the model favours the clean text's answer, in nats",
    "recovered": "the effect, as a share of the gap between the two runs",
}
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
class Localization(Result):
    """What `localize` returns."""

    name, kind, title = "localize", "a localisation", "Patching"
    about = (
        "The model runs on a clean text, and on a corrupted one that leads to another answer. For a concept, the two "
        "texts show earlier questions answered on opposite sides."
    )
    terms = _TERMS

    table: pd.DataFrame  # a row for each site and position, in the order measured
    gap: Gap
    shape: Shape  # of the model's heads
    settings: LocalizeSettings

    def to_frame(self) -> pd.DataFrame:
        """A row for each site and position, the largest effect of either sign first."""
        return self.table.sort_values("effect", key=lambda effect: -effect.abs(), kind="stable", ignore_index=True)

    def merge(self, other: "Localization") -> "Localization":
        """The rows of both, which must come from the same runs. An exact effect replaces its estimate."""
        ours, theirs = (part.settings.model_dump(exclude={"versions", "name", "model"}) for part in (self, other))
        models = self.settings.model, other.settings.model
        ours["model"], theirs["model"] = (models[0].dtype, []), (models[1].dtype, models[0].differences(models[1]))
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

    def figures(self) -> dict[str, "Figure"]:
        if self.settings.corruption == "sides":  # a concept's run has one kind of site
            return {"localize": self.plot()}
        return {f"localize-{kind}": self.plot(kind) for kind in self.table["site"].unique()}

    def tables(self) -> list[Table]:
        columns = [
            site_column("site"),
            Column("position", "position", lambda row: row.position + printable(f" {row.token!r}") * bool(row.token)),
            Column("effect", "effect", "{effect:+.3g}"),
            Column("ci_low", "95% interval", "[{ci_low:+.3g}, {ci_high:+.3g}]"),
            Column("recovered", "recovered", "{recovered:+.0%}"),
            Column("auc", "auc", "{auc:.3f}"),
            Column("method", "method"),
        ]
        largest = self.to_frame()[:_N_SHOWN]
        return [Table(largest, columns, note=f"The {len(largest)} largest of {len(self.table)} effects, in nats.")]

    def findings(self) -> list[list[str]]:
        top = next(self.to_frame().itertuples())
        sentences = [f"The largest effect of patching is {top.effect:+.3g}, in {site_of(top).title.lower()}."]
        sentences.append(f"The metric: {self.gap}.")
        if not self.gap.is_clear:
            sentences.append("With no clear gap there is little to localise, and no share is given. Try more data.")
        if (self.table["method"] == "attribution").any():
            sentences.append("Attribution is a first-order approximation, which can miss or misjudge a large effect.")
        return [sentences]

    @property
    def _title(self) -> str:
        return "Causal tracing" if self.settings.corruption == "noise" else "Patching"

    def __repr__(self) -> str:
        top, estimated = next(self.to_frame().itertuples()), (self.table["method"] == "attribution").sum()
        note = f"; {estimated} of {len(self.table)} effects by attribution, an approximation" if estimated else ""
        return (
            f"Localization({self._title.lower()} on {self.settings.name}, n = {self.settings.n_pairs}; {self.gap}; "
            f"largest effect {top.effect:+.3g} in {site_of(top).title.lower()}{note})"
        )

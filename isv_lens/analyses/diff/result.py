"""Two models compared, by layer and by head."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
from pydantic import Field

from isv_lens.analyses.spoof.head_response import Method
from isv_lens.core.display import Column, Table, named, site_column
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.provenance import ModelInfo, Record, library_versions
from isv_lens.core.result import Result
from isv_lens.core.sites import Head
from isv_lens.core.theme import SMALL_ALPHA

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Part = Literal["layers", "heads"]
_MOST_NAMED, _MOST_LISTED = 8, 20
_TERMS = {
    "CKA": "how alike two layers' activations are. It is 1 if they differ only by a rotation and a scale",
    "flipped": "a head whose vector steers later heads towards the concept in one model, and away from it in the other",
}


def short_names(first: ModelInfo, second: ModelInfo) -> tuple[str, str]:
    """With the fingerprints where two checkpoints go by one name."""
    name, other = (Path(info.adapter or info.name).name or info.name for info in (first, second))
    return (name, other) if name != other else (f"{name} ({first.short_id})", f"{other} ({second.short_id})")


class HeadSettings(Record):
    """How the heads of two checkpoints were measured."""

    method: Method
    heads: tuple[str, ...] | None
    top_k: int | None  # with neither, every head is scored
    max_questions: int | None
    min_auc: float
    downstream_auc: float
    setting: Literal["open-ended", "choice"]
    read: Literal["last", "mean"]
    template_args: dict[str, Any]


class DiffSettings(Record):
    """All that a diff depends on, beside its two models."""

    concept: str
    data_hash: str
    own_texts: bool  # the layers were compared on the user's texts, not the concept's
    samples_hash: str
    n_samples: int  # with those that were then left out as massive
    seed: int
    heads: HeadSettings | None
    versions: dict[str, str] = Field(default_factory=library_versions)


@dataclass(frozen=True, eq=False, repr=False)
class Diff(Result):
    """What `diff` returns. A change is the other model's value minus the first's."""

    name, kind, title = "diff", "a diff", "Two models"
    about = (
        "CKA, SVCCA and PWCCA are three measures of how alike two layers are. Unrelated layers do not score 0, so read "
        "each against its chance level."
    )
    terms = _TERMS

    model: ModelInfo
    other: ModelInfo
    layers: pd.DataFrame
    heads: pd.DataFrame | None  # only for two checkpoints of one architecture
    n_massive: int  # samples that were left out for their massive activations
    settings: DiffSettings

    @property
    def n_samples(self) -> int:
        return self.settings.n_samples - self.n_massive

    @property
    def flipped(self) -> tuple[Head, ...]:
        """The discriminative heads that are inverted in one model and regular in the other, by size of change."""
        return tuple(Head(*pair) for pair in self.to_frame("heads").query("flipped")[["layer", "head"]].values.tolist())

    def to_frame(self, part: Part = "layers") -> pd.DataFrame:
        """A row for each layer of the first model. Or for each head: the flipped ones first, then by change."""
        check_option("part", part, Part)
        if part == "layers":
            return self.layers.copy()
        if self.heads is None:
            raise InputError("This diff has no heads. They are compared between two checkpoints of one architecture.")
        order = ["flipped", "spoof_change", "auc_change"]
        return self.heads.sort_values(order, ascending=False, key=abs, ignore_index=True)

    def plot(self, part: Part = "layers") -> "Figure":
        """The three similarities by layer, or the heads' changes."""
        from isv_lens.analyses.diff import plots as diff

        frame, source = self.to_frame(part), self.settings
        if part == "heads" and source.heads:
            return diff.heads_figure(frame, self._names, source.concept, source.heads.method)
        return diff.layers_figure(
            frame, self._names, self.n_samples, "your texts" if source.own_texts else source.concept
        )

    def csv_files(self) -> dict[str, pd.DataFrame]:
        return {"diff": self.to_frame()} | ({"diff-heads": self.to_frame("heads")} if self.settings.heads else {})

    def figures(self) -> dict[str, "Figure"]:
        return {"diff": self.plot()} | ({"diff-heads": self.plot("heads")} if self.settings.heads else {})

    def tables(self) -> list[Table]:
        measures = [Column(m, f"{m} (chance)", f"{{{m}:.4f}} ({{{m}_chance:.2f}})") for m in ("cka", "svcca", "pwcca")]
        note = f"{self.n_samples:,} samples; {self.n_massive:,} more were left out for massive activations."
        tables = [Table(self.layers, [Column("layer", "layer"), Column("other_layer", "other"), *measures], note=note)]
        if self.settings.heads and self.flipped:
            layouts = {"auc": ".3f", "other_auc": ".3f", "cosine": "+.3f", "spoof": "+.3f", "other_spoof": "+.3f"}
            columns = [site_column("head"), *(Column(name, name, f"{{{name}:{to}}}") for name, to in layouts.items())]
            rest = "diff-heads.csv has the rest." * (len(self.flipped) > _MOST_LISTED)
            tables.append(Table(self.to_frame("heads").query("flipped")[:_MOST_LISTED], columns, "Flipped heads", rest))
        return tables

    def findings(self) -> list[list[str]]:
        cka = self.layers["cka"]
        paragraphs = [[f"The layers of {' and '.join(self._names)} have a CKA of {cka.min():.3f} to {cka.max():.3f}."]]
        if self.heads is not None and (settings := self.settings.heads):
            detects = self.heads[["auc", "other_auc"]].min(axis=1) >= settings.min_auc
            n_scored = (self.heads["spoof_change"].notna() & detects).sum()
            flips = (
                f"Flipped: {len(self.flipped)} of the {n_scored} scored heads with AUC >= {settings.min_auc:g} in both."
            )
            limit = "These scores are the small-alpha limit. --method fast --heads ... gives the paper's."
            names = named(self.to_frame("heads").query("flipped"), "By size of change: ")
            paragraphs.append([flips, *[f"{names}."] * bool(names), *[limit] * (settings.method == "gradient")])
        return paragraphs

    @property
    def _names(self) -> tuple[str, str]:
        return short_names(self.model, self.other)

    def __repr__(self) -> str:
        cka = self.layers["cka"]
        text = f"{' against '.join(self._names)}, {self.n_samples:,} samples: CKA {cka.min():.3f} to {cka.max():.3f}"
        if self.settings.heads:
            names = [*map(str, self.flipped[:_MOST_NAMED]), *["..."] * (len(self.flipped) > _MOST_NAMED)]
            limit = f" ({SMALL_ALPHA})" if self.settings.heads.method == "gradient" else ""
            text += f"; flipped on {self.settings.concept}{limit}: {', '.join(names) or 'none'}"
        return f"Diff({text})"

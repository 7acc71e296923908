"""Two models compared, by layer and by head."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
from pydantic import Field

from isv_lens.analyses.spoof.head_response import Method
from isv_lens.core import storage
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.frames import from_stored, to_stored
from isv_lens.core.notebook import card
from isv_lens.core.provenance import ModelInfo, Record, library_versions
from isv_lens.core.sites import Head
from isv_lens.core.theme import SMALL_ALPHA

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Part = Literal["layers", "heads"]
_KIND = "a diff"
_MOST_NAMED = 8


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
class Diff:
    """What `diff` returns. A change is the other model's value minus the first's."""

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

    def save(self, path: storage.PathLike) -> Path:
        frames, arrays = to_stored({"layers": self.layers} | ({} if self.heads is None else {"heads": self.heads}))
        record = {name: getattr(self, name).model_dump() for name in ("model", "other", "settings")}
        return storage.save(path, _KIND, record | {"n_massive": self.n_massive, "frames": frames}, arrays)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Diff":
        record, arrays = storage.load(path, _KIND)
        frames = from_stored(record["frames"], arrays)
        model, other = ModelInfo(**record["model"]), ModelInfo(**record["other"])
        settings = DiffSettings(**record["settings"])
        return cls(model, other, frames["layers"], frames.get("heads"), record["n_massive"], settings)

    @property
    def _names(self) -> tuple[str, str]:
        """Short, and with the fingerprints where two checkpoints go by one name."""
        name, other = (Path(info.adapter or info.name).name or info.name for info in (self.model, self.other))
        if name != other:
            return name, other
        return f"{name} ({self.model.fingerprint[:8]})", f"{other} ({self.other.fingerprint[:8]})"

    def _repr_html_(self) -> str:
        layers = card(repr(self), self.layers)
        return layers if self.heads is None else layers + card("The heads that changed most", self.to_frame("heads"))

    def __repr__(self) -> str:
        cka = self.layers["cka"]
        text = f"{' against '.join(self._names)}, {self.n_samples:,} samples: CKA {cka.min():.3f} to {cka.max():.3f}"
        if self.settings.heads:
            names = [*map(str, self.flipped[:_MOST_NAMED]), *["..."] * (len(self.flipped) > _MOST_NAMED)]
            limit = f" ({SMALL_ALPHA})" if self.settings.heads.method == "gradient" else ""
            text += f"; flipped on {self.settings.concept}{limit}: {', '.join(names) or 'none'}"
        return f"Diff({text})"

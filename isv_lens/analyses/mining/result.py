"""What mining found, and how well the spoof score predicted it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from isv_lens.core import frames as tables
from isv_lens.core import stats, storage
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.notebook import card
from isv_lens.core.provenance import ModelInfo, Provenance, Record
from isv_lens.core.sites import SiteLike, as_head

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_KIND = "mining results"
_N_REPLICATES = 1000


class MiningSettings(Record):
    model: ModelInfo
    vectors: str
    scorer: dict[str, Any]
    alphas: tuple[float, ...]
    test_alphas: tuple[float, ...] | None  # where test has a set of its own
    stop_at_first: bool
    extremes: int | None
    max_questions: int | None
    min_auc: float
    downstream_auc: float
    min_mono: float
    min_effect: float | None  # None: from the control
    n_selected: int
    seed: int


@dataclass(frozen=True, eq=False, repr=False)
class Mining:
    """What `mine` returns."""

    heads: pd.DataFrame  # a row for each head on validation, and for each selected head on test
    curves: pd.DataFrame  # layer, head, split, direction (mu or random), alpha, score, degraded
    samples: pd.DataFrame  # the text on which the selected heads' ranges were checked
    min_effect: float  # the threshold that was used
    settings: MiningSettings
    provenance: Provenance
    gaps: dict[str, int] = field(default_factory=dict)  # a judge's `failed` grades, and `cut_off` answers

    def __contains__(self, head: SiteLike) -> bool:
        return as_head(head, self.provenance.site) in zip(self.heads["layer"], self.heads["head"], strict=True)

    @property
    def validation(self) -> pd.DataFrame:
        """The row of each head on validation, where its kind is decided."""
        return self.heads[self.heads["split"] == "validation"]

    @property
    def retested(self) -> pd.DataFrame:
        """The paper's population: each selected head on test, with the kind that validation gave it."""
        chosen = _with_effect(self.validation).rename(columns={"effect": "validation_effect"})
        on_test = self.heads.query("split == 'test'").drop(columns="kind")
        return _with_effect(chosen[["layer", "head", "kind", "validation_effect"]].merge(on_test))

    @property
    def unmeasured(self) -> str:
        """Why some heads have no statistics, or nothing if all have."""
        if not (n := int(self.validation["s_mono"].isna().sum())):
            return ""
        return (
            f"{n} of {len(self.validation)} could not be measured, and count as neither: their curve is flat, or under "
            "five alphas, 0 and both signs among them, were left undegraded. Give more and smaller alphas."
        )

    def to_frame(self) -> pd.DataFrame:
        return self.heads.copy()

    def check(self) -> pd.DataFrame:
        """The paper's check (Sec. 5): the spoof score's AUC, and its accuracy at 0, for telling ISVs from RSVs.

        One row is for every head that validation classified. The other is the paper's population: the selected
        heads, with the kind from validation and the spoof score from test.
        """
        return pd.DataFrame(
            {"population": name, **separation(rows, self.settings.seed)}
            for name, rows in (("classified", self._classified), ("selected", self.retested.dropna(subset="spoof")))
        )

    def thresholds(self, steps: int = 6) -> pd.DataFrame:
        """The same AUC over the classified heads, as the two thresholds tighten (App. D.2)."""
        return by_thresholds(_with_effect(self._classified), self.settings.min_mono, self.min_effect, steps)

    def plot(self, which: SiteLike = "overview") -> "Figure":
        """`"overview"` (Fig. 4), `"thresholds"` (Fig. 5), the selected heads' `"curves"` or one head's (Fig. 2)."""
        from isv_lens.analyses.mining import curve_plots as sweeps
        from isv_lens.analyses.mining import plots as mining

        heads, scorer = self.validation, self.settings.scorer["name"]
        if isinstance(which, str) and not which[-1:].isdigit():
            check_option("A figure that is not a head's", which, Literal["overview", "curves", "thresholds"])
            if which == "curves":
                return sweeps.many_sweeps(self.curves, heads.query("selected"), scorer)
            if which == "thresholds":
                return mining.threshold_map(self.thresholds())
            return mining.overview(heads, self.min_effect)
        head = as_head(which, self.provenance.site)
        if head not in self:
            raise InputError(f"{head.title} was not mined.")
        return sweeps.one_sweep(self.curves, heads.merge(pd.DataFrame([head])), scorer)

    def save(self, path: storage.PathLike) -> Path:
        layout, arrays = tables.to_stored({"heads": self.heads, "curves": self.curves, "samples": self.samples})
        record = {
            "gaps": self.gaps,
            "tables": layout,
            "settings": self.settings.model_dump(),
            "provenance": self.provenance.model_dump(),
        }
        return storage.save(path, _KIND, record, arrays | {"min_effect": np.array([self.min_effect])})

    @classmethod
    def load(cls, path: storage.PathLike) -> "Mining":
        record, arrays = storage.load(path, _KIND)
        return cls(
            **tables.from_stored(record["tables"], arrays),
            min_effect=float(arrays["min_effect"][0]),
            settings=MiningSettings(**record["settings"]),
            provenance=Provenance(**record["provenance"]),
            gaps=record["gaps"],
        )

    @property
    def _classified(self) -> pd.DataFrame:
        """A head with no downstream head has no spoof score to test."""
        return self.heads.query("split == 'validation' and kind != 'neither'").dropna(subset="spoof")

    def _repr_html_(self) -> str:
        return card(repr(self), self.validation.sort_values(["selected", "s_mono"], ascending=[False, True]))

    def __repr__(self) -> str:
        kinds = self.validation["kind"].value_counts()
        counts = ", ".join(f"{kinds.get(kind, 0)} {kind}" for kind in ("isv", "rsv", "neither"))
        return f"Mining({self.provenance.concept}, {self.settings.scorer['name']}: {counts})"


def _with_effect(rows: pd.DataFrame) -> pd.DataFrame:
    """The effect of a head's own kind, whichever way its curve runs on this split."""
    return rows.assign(effect=rows["s_isv"].where(rows["kind"] == "isv", rows["s_rsv"]))


def auc_of_spoof(rows: pd.DataFrame) -> dict[str, float]:
    regular = (rows["kind"] == "rsv").to_numpy()
    auc = float(stats.auc(rows["spoof"].to_numpy(), regular)) if 0 < regular.sum() < len(rows) else math.nan
    return {"n_isv": int((~regular).sum()), "n_rsv": int(regular.sum()), "auc": auc}


def by_thresholds(rows: pd.DataFrame, min_mono: float, min_effect: float, steps: int) -> pd.DataFrame:
    found = []
    for mono in np.linspace(min_mono, 1, steps):
        for least in np.linspace(min_effect, rows["effect"].max(), steps, endpoint=False) if len(rows) else ():
            kept = rows[(rows["s_mono"].abs() >= mono - 1e-9) & (rows["effect"] >= least)]
            found.append({"min_mono": mono, "min_effect": least, **auc_of_spoof(kept)})
    return pd.DataFrame(found, columns=["min_mono", "min_effect", "n_isv", "n_rsv", "auc"])


def separation(rows: pd.DataFrame, seed: int) -> dict[str, float]:
    """The AUC's interval is a bootstrap within each kind; the accuracy's is Wilson's."""
    found = auc_of_spoof(rows) | {"auc_low": math.nan, "auc_high": math.nan}
    inverted, regular = (rows.loc[rows["kind"] == kind, "spoof"].to_numpy() for kind in ("isv", "rsv"))
    # With a perfect split every replicate is perfect too, and an interval of [1, 1] would claim too much.
    if 0 < found["auc"] < 1:
        rng = np.random.default_rng(seed)
        draws = np.concatenate([rng.choice(side, (len(side), _N_REPLICATES)) for side in (inverted, regular)])
        found["auc_low"], found["auc_high"] = stats.interval(stats.auc(draws, np.arange(len(rows)) >= len(inverted)))
    right = int((inverted < 0).sum() + (regular >= 0).sum())
    low, high = binomtest(right, len(rows)).proportion_ci(method="wilson") if len(rows) else (math.nan, math.nan)
    return found | {
        "accuracy": right / len(rows) if len(rows) else math.nan,
        "accuracy_low": low,
        "accuracy_high": high,
    }

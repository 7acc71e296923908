"""What mining found, and how well the spoof score predicted it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from isv_lens.analyses.mining.config import MiningOptions
from isv_lens.analyses.operators.through import operator_note
from isv_lens.core import stats
from isv_lens.core.display import Column, Samples, Table, count, estimate, named, share, site_column
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.provenance import ModelInfo, Provenance
from isv_lens.core.result import Result
from isv_lens.core.sites import Site, SiteLike, as_head, noun_of, site_of
from isv_lens.scoring.evaluator import describe_gaps

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_COLUMNS = [
    Column("kind", "kind", lambda row: row.kind + "*" * row.selected, "by the model's behaviour; * went on to test"),
    Column("auc", "auc", "{auc:.3f}"),
    Column("s_mono", "s_mono", "{s_mono:+.2f}", "monotonicity, the rank correlation of the score with alpha"),
    Column("effect", "effect", "{effect:.3f}", "how far steering moves the score"),
    Column("control", "random", "{control:.3f}", "the effect of a random direction"),
    Column("share_up", "down / up", "{share_down:.0%} / {share_up:.0%}", "the questions whose score falls, and rises"),
    Column("alpha_max", "alphas", "{alpha_min:g} to {alpha_max:g}", "those that are not degraded"),
    Column(
        "n_questions",
        "rests on",
        "{n_alphas:.0f} x {n_questions:.0f}",
        "how many of those alphas were measured, and on how many questions",
    ),
    Column("mined_spoof", "mined spoof", "{mined_spoof:+.3f}", "the spoof score over those alphas"),
]
_TERMS = {
    "ISV": "an inverted steering vector. The model's output shows less of the concept as more of it is added",
    "RSV": "a regular steering vector. The output shows more of the concept",
    "s_mono": "monotonicity, from -1 where the score falls steadily with alpha to +1 where it rises steadily",
    "effect": "how far the score moves between negative and positive alphas",
}
_CHECK_COLUMNS = [
    Column("population", "vectors"),
    Column("n_isv", "ISVs"),
    Column("n_rsv", "RSVs"),
    Column("auc", "auc", "{auc:.2f}"),
    Column("auc_low", "95% interval", "[{auc_low:.2f}, {auc_high:.2f}]"),
    Column("accuracy", "sign is right", "{accuracy:.2f}"),
    Column("accuracy_low", "95% interval", "[{accuracy_low:.2f}, {accuracy_high:.2f}]"),
]


class MiningSettings(MiningOptions):
    """The options with their defaults worked out, and what they were applied to."""

    alphas: tuple[float, ...]
    race: bool = False  # a stored result that does not say measured every point
    test_alphas: tuple[float, ...] | None  # where test has a set of its own
    min_auc: float
    model: ModelInfo
    vectors: str
    scorer: dict[str, Any]
    seed: int
    operator: str = "add"


@dataclass(frozen=True, eq=False, repr=False)
class Mining(Result):
    """What `mine` returns."""

    name, kind, title = "mine", "mining results", "Steering one vector at a time"
    about = (
        "Each vector is added alone at many strengths, and the model's output is scored for the concept. This shows "
        "which vectors really steer backwards, and so tests the spoof score."
    )
    terms = _TERMS

    heads: pd.DataFrame  # a row for each head on validation, and for each selected head on test
    curves: pd.DataFrame  # layer, head, split, direction (mu or random), alpha, score, degraded, n_questions, band_*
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
        chosen = _with_effect_of_kind(self.validation).rename(columns={"effect": "validation_effect"})
        on_test = self.heads.query("split == 'test'").drop(columns="kind")
        return _with_effect_of_kind(chosen[["layer", "head", "kind", "validation_effect"]].merge(on_test))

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
        return by_thresholds(_with_effect_of_kind(self._classified), self.settings.min_mono, self.min_effect, steps)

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

    def figures(self) -> dict[str, "Figure"]:
        return {"mining": self.plot()} | {f"mining-{name}": self.plot(name) for name in ("curves", "thresholds")}

    def site_details(self, site: Site) -> dict[str, "Figure | str"]:
        return {"curve": self.plot(site)} if site in self else {}

    def tables(self) -> list[Table]:
        heads = with_effect(self.heads).sort_values(["kind", "s_mono"]).rename(columns={"spoof": "mined_spoof"})
        columns = [site_column(noun_of(self.provenance.site)), *(c for c in _COLUMNS if c.name in heads)]
        source = "from random directions of the same norm" if self.settings.min_effect is None else "as given"
        note = (
            "isv, rsv: an inverted, a regular steering vector. *: selected, and measured again on test.\n"
            f"neither: AUC under {self.settings.min_auc:g}, |s_mono| under {self.settings.min_mono:g}, or an effect "
            f"under {self.min_effect:.3f}, {source}."
        )
        if self.settings.race:
            note += "\nrests on: alphas x questions. Vectors got more only while in doubt; --no-race measures all."
        tables = [Table(heads.query("split == 'validation'"), columns, "On validation", note, per_site=True)]
        if self.validation["selected"].any():
            tables.append(Table(heads.query("split == 'test'"), columns, "The selected, on test"))
            # Without the extras, validation has no spoof scores to check.
            tables.append(
                Table(
                    self.check()[0 if self.settings.extras else 1 :],
                    _CHECK_COLUMNS,
                    "How well the spoof score tells ISVs from RSVs",
                )
            )
        return tables

    def findings(self) -> list[Iterator[str]]:
        return [chain(self._behaviour(), operator_note(self.settings.operator))]

    def generations(self) -> Iterator[Samples]:
        for row in self.validation.query("selected").sort_values("kind").itertuples() if len(self.samples) else ():
            texts = self.samples[(self.samples["layer"] == row.layer) & (self.samples["head"] == row.head)]
            answers = {f"alpha {alpha:+g}": texts[texts["alpha"] == alpha] for alpha in (row.alpha_min, row.alpha_max)}
            yield Samples(f"{site_of(row).title} ({row.kind.upper()}) at the ends of its range, on validation", answers)

    def _behaviour(self) -> Iterator[str]:
        heads, noun = self.validation, noun_of(self.provenance.site)
        isv, rsv = (int((heads["kind"] == kind).sum()) for kind in ("isv", "rsv"))
        if heads["s_mono"].isna().all():
            yield from (f"Mining could measure no {noun}.", self.unmeasured)
            return
        backwards = share(isv, len(heads), f"mined {noun}", "steers", "steer")
        yield f"By the model's behaviour, {backwards} backwards{named(heads[heads['kind'] == 'isv'], ': ')}."
        yield (
            f"By the {self.settings.scorer['name']} score on validation: {count(isv, 'ISV')}, "
            f"{count(rsv, 'RSV')} and {len(heads) - isv - rsv} neither."
        )
        yield from filter(None, [self.unmeasured, *describe_gaps(self.gaps)])
        if math.isnan(self.min_effect):
            yield "No random direction could be measured, so there was no effect threshold and nothing was classified."
        retested = heads.merge(self.heads.query("split == 'test'"), on=["layer", "head"])
        if len(retested):
            kept = (retested["kind_x"] == retested["kind_y"]).sum()
            yield f"On test, {kept} of the {len(retested)} selected as the strongest had the same kind again."
        check = next(self.check().itertuples())
        if not math.isnan(check.auc):
            yield (
                f"The spoof score tells {count(check.n_isv, 'ISV')} from {count(check.n_rsv, 'RSV')} with an AUC of "
                f"{estimate(check.auc, check.auc_low, check.auc_high, '.2f')}, and its sign is right for "
                f"{estimate(check.accuracy, check.accuracy_low, check.accuracy_high, '.0%')}."
            )
            if self.settings.extremes:
                yield "Only vectors with extreme spoof scores were swept, which flatters these figures."

    @property
    def _classified(self) -> pd.DataFrame:
        """A head with no downstream head has no spoof score to test."""
        return self.heads.query("split == 'validation' and kind != 'neither'").dropna(subset="spoof")

    def __repr__(self) -> str:
        kinds = self.validation["kind"].value_counts()
        counts = ", ".join(f"{kinds.get(kind, 0)} {kind}" for kind in ("isv", "rsv", "neither"))
        return f"Mining({self.provenance.concept}, {self.settings.scorer['name']}: {counts})"


def with_effect(heads: pd.DataFrame) -> pd.DataFrame:
    """The effect is the one in the direction in which a head's curve runs, unless `heads` has its own."""
    if "effect" in heads:
        return heads
    return heads.assign(effect=heads["s_isv"].where(heads["s_mono"] < 0, heads["s_rsv"]))


def _with_effect_of_kind(rows: pd.DataFrame) -> pd.DataFrame:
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
        draws = np.concatenate([rng.choice(side, (len(side), stats.N_REPLICATES)) for side in (inverted, regular)])
        found["auc_low"], found["auc_high"] = stats.interval(stats.auc(draws, np.arange(len(rows)) >= len(inverted)))
    right = int((inverted < 0).sum() + (regular >= 0).sum())
    low, high = binomtest(right, len(rows)).proportion_ci(method="wilson") if len(rows) else (math.nan, math.nan)
    return found | {
        "accuracy": right / len(rows) if len(rows) else math.nan,
        "accuracy_low": low,
        "accuracy_high": high,
    }

"""What the ITI search found."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, get_args

import pandas as pd

from isv_lens.analyses.spoof.result import ScoreSettings
from isv_lens.analyses.steering.config import Goal
from isv_lens.core.display import Column, Samples, Table, count, estimate, listed
from isv_lens.core.errors import InputError, check_option
from isv_lens.core.provenance import ModelInfo, Provenance, Record
from isv_lens.core.result import Result
from isv_lens.core.sites import noun_of
from isv_lens.data.quiz import LEAST_KNOWN
from isv_lens.hooks import Bundle
from isv_lens.hooks.bundle import with_caution
from isv_lens.scoring.evaluator import describe_gaps

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

NAMES = {
    "baseline": "Unsteered",
    "prompt": "Prompting",
    "caa": "CAA",
    "iti": "ITI",
    "iti-rrf": "ITI-RRF",
    "iti-adaptive": "Adaptive flips",
    "optimised": "Optimised steering",
    "kernel": "Kernel steering",
    "affine": "Affine steering",
    "conditional": "Conditional steering",
    "random-flip": "Random flips",
}
TERMS = {
    "ITI": "inference-time intervention, which adds the k vectors that detect the concept best",
    "ITI-RRF": "ITI, but with the vectors whose spoof score is negative flipped to point the other way",
    "limits": "the most damage allowed, in lost capability and in degraded answers. A steering has kept to them, "
    "is in doubt (over one by less than the sampling error), or has failed",
}
TOO_FEW_KNOWN = f"the unsteered model knows under {LEAST_KNOWN} answers in that half. Give a longer or easier --quiz."
OVER = ("failed", "in doubt")  # of the column `limits`
_Figure = Literal["comparison", "grid"]
_COLUMNS = [
    Column("goal", "goal"),
    Column("method", "method"),
    Column("k", "k", lambda row: str(row.k or "-")),
    Column("alpha", "alpha", lambda row: f"{row.alpha:g}" if row.k else "-"),
    Column("flipped", "flipped", lambda row: str(row.flipped) if row.k else "-"),
    Column("score", "score", "{score:.3f}"),
    Column("ci_low", "95% interval", "[{ci_low:.3f}, {ci_high:.3f}]"),
    Column("gain", "gain", lambda row: f"{row.gain:+.3f}" if row.k else "-"),
    Column("gain_low", "95% interval", lambda row: f"[{row.gain_low:+.3f}, {row.gain_high:+.3f}]" if row.k else "-"),
    Column("degraded", "degraded", "{degraded:.0%}"),
    Column("capability", "capability", "{capability:.0%}"),
    Column("drift", "drift", "{drift:.3f}"),
    Column("limits", "limits", lambda row: row.limits if row.k and row.limits else "-"),
]


class SearchSettings(Record):
    model: ModelInfo
    vectors: str
    scorer: dict[str, Any]
    ks: tuple[int, ...]
    alphas: tuple[float, ...]
    n_validation: int
    n_test: int
    seed: int
    rule: str = "paper"
    min_capability: float = 0.0
    max_degraded: float = 0.05
    n_known: int = 0  # the quiz questions of test that the unsteered model answers rightly
    n_known_validation: int | None = None

    def cautions(self) -> list[str]:
        splits = {"validation, so it limited no choice": self.n_known_validation, "test": self.n_known}
        where = ", nor on ".join(split for split, n in splits.items() if n == 0)
        return [f"Capability was not measured on {where}: {TOO_FEW_KNOWN}"] * bool(where)

    def describe_damage(self, name: str, row: Any) -> str:
        """For a row that is over a limit. It names only the measures that are."""
        capability = estimate(row.capability, row.capability_low, row.capability_high, ".0%")
        added = estimate(row.added_degraded, row.added_degraded_low, row.added_degraded_high, "+.0%")
        measures = [
            f"its capability is {capability}, with a limit of {self.min_capability:.0%}",
            f"it changes the share of degraded answers by {added}, with a limit of {self.max_degraded:+.0%}",
        ]
        are_over = row.capability < self.min_capability, row.added_degraded > self.max_degraded
        over = ", and ".join(compress(measures, are_over))
        return f"{name} {'failed' if row.limits == 'failed' else 'is in doubt'} on test{': ' * bool(over)}{over}."


class ItiSettings(SearchSettings):
    spoof: ScoreSettings
    ranking: str
    scaling: str
    optimise: str | None = None


def damage(row: Any) -> str:
    """What was measured of it, to stand beside the row's score."""
    layouts = {"degraded": "{:.0%} degraded", "capability": "capability {:.0%}", "drift": "drift {:.3f}"}
    values = {name: getattr(row, name, math.nan) for name in layouts}
    return ", ".join(layouts[name].format(x) for name, x in values.items() if not math.isnan(x)) or "not measured"


def chosen_bundle(bundles: dict[str, Bundle], method: str, goal: str) -> Bundle:
    check_option("goal", goal, Goal)
    if method == "prompt" or method in get_args(Goal):
        raise InputError("bundle takes a method and then a goal. A prompt is no bundle: its messages are in `prompts`.")
    if f"{method}-{goal}" not in bundles:
        raise InputError(
            f"No bundle was chosen for {method}-{goal}: it was not searched, or all its cells did too much damage. "
            f"There are: {', '.join(bundles) or 'none'}."
        )
    return with_caution(bundles[f"{method}-{goal}"])


@dataclass(frozen=True, eq=False, repr=False)
class ItiSearch(Result):
    """What `search_iti` returns."""

    name, kind, title = "iti", "an ITI search", "ITI against ITI-RRF"
    about = (
        "Each method chose how many vectors to add (k) and how strongly (alpha) on validation, and was then measured "
        "on test. Random flips are a control: as many of ITI-RRF's vectors are flipped, but chosen at random."
    )
    terms = TERMS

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
        return chosen_bundle(self.bundles, method, goal)

    @property
    def by_gradient(self) -> bool:
        """Whether the flips come from gradient scores, the small-alpha limit."""
        return self.settings.spoof.method == "gradient"

    def plot(self, which: _Figure = "comparison") -> "Figure":
        """ITI beside ITI-RRF on test with intervals, or the `"grid"` of k and alpha on validation."""
        from isv_lens.analyses.steering.plots import comparison, search_grid

        check_option("The figure", which, _Figure)
        about = self.settings.scorer["name"], noun_of(self.provenance.site), self.by_gradient
        if which == "comparison":
            return comparison(self.table, *about)
        # A cell that only guided the search is not marked there, however much of the quiz it lost.
        forgets = self.grid.get("capability", math.nan) < self.settings.min_capability - 1e-9
        return search_grid(self.grid.assign(degraded=self.grid["degraded"] | forgets), *about)

    def figures(self) -> dict[str, "Figure"]:
        return {"iti": self.plot(), "iti-grid": self.plot("grid")}

    def bundle_files(self) -> dict[str, Bundle]:
        return self.bundles

    def tables(self) -> list[Table]:
        note = "gain: how much further than ITI a method moves the score towards the goal, question by question."
        if not self.table.query("method != 'baseline'")["k"].all():
            note += "\nA method without a k had no usable setting, so its row shows the unsteered model."
        if self.settings.n_known:
            note += f"\ncapability: of {self.settings.n_known} right answers to unrelated questions, those that remain."
        return [Table(self.table, [column for column in _COLUMNS if column.name in self.table], "On test", note)]

    def findings(self) -> list[Iterable[str]]:
        return [*map(self._comparison, self.table["goal"].unique()), *filter(None, [describe_gaps(self.gaps)])]

    def generations(self) -> Iterator[Samples]:
        for goal, texts in self.samples.groupby("goal", sort=False) if len(self.samples) else ():
            # A method with no sound cell is unsteered, and its answers are not to be shown as steered ones.
            chosen = self.table.query("goal == @goal and (method == 'baseline' or (k > 0 and method != 'random-flip'))")
            answers = {
                NAMES[row.method] + f", k {row.k}, alpha {row.alpha:g}" * (row.k > 0): texts[
                    texts["method"] == row.method
                ]
                for row in chosen.itertuples()
            }
            yield Samples(f"Steered to {goal} the concept, on test", answers)

    def _comparison(self, goal: str) -> Iterator[str]:
        rows: dict[str, Any] = {row.method: row for row in self.table[self.table["goal"] == goal].itertuples()}
        base, plain, rrf = rows["baseline"], rows["iti"], rows["iti-rrf"]
        if not (plain.k or rrf.k):
            yield f"Nothing was steered to {goal} the concept: every setting of ITI and ITI-RRF did too much damage."
            if not math.isnan(most := self.grid.query("goal == @goal").get("capability", pd.Series()).max()):
                yield f"On validation, the mildest kept {most:.0%} of the model's right answers to unrelated questions."
            yield "Try smaller alphas, with --replace."
            return
        # Older results have no limits on test, so their headline must name the damage itself.
        is_harmful = rrf.k and "limits" not in self.table and rrf.degraded - base.degraded > self.settings.max_degraded
        but = f", and {rrf.degraded:.0%} of its answers are degraded" if is_harmful else ""
        yield f"To {goal} the concept, ITI-RRF {_verdict(rrf, base.score, bool(plain.k))}{but}."
        steered = [row for row in (plain, rrf) if row.k]
        scores = [f"{base.score:.3f} unsteered", *(f"{row.score:.3f} with {NAMES[row.method]}" for row in steered)]
        gain = f": a gain towards the goal of {estimate(rrf.gain, rrf.gain_low, rrf.gain_high, '+.3f')}"
        yield (
            f"On {self.settings.n_test} test questions the {self.settings.scorer['name']} score is "
            f"{listed(scores)}{gain * bool(rrf.k)}."
        )
        yield from (f"Damage with {NAMES[row.method]}: {damage(row)}." for row in steered)
        if base.degraded > 0:
            yield f"Unsteered, {base.degraded:.0%} of answers are degraded."
        if rrf.k and not rrf.flipped:
            yield "ITI-RRF flips none of its vectors."
        elif rrf.k:
            control = rows.get("random-flip")
            beside = f"; as many flips at random give {control.score:.3f}" if control else ""
            yield f"ITI-RRF flips {rrf.flipped} of its {count(rrf.k, noun_of(self.provenance.site))}{beside}."
        if (learned := rows.get("optimised")) and learned.k:
            yield f"Optimising its {self.settings.optimise} on train gives {learned.score:.3f} ({damage(learned)})."
        for name in (name for name, row in (("ITI", plain), ("ITI-RRF", rrf)) if not row.k):
            yield f"Every setting of {name} did too much damage, so nothing was steered with it."
        if "limits" in self.table:
            yield from self._damage([row for row in rows.values() if row.k and row.limits])
        if missing := sum(row.missing for row in rows.values()):
            yield f"{count(missing, 'missing score')} had to be left out of the means."
        if self.by_gradient:
            yield "The flips come from gradient scores, the small-alpha limit."

    def _damage(self, choices: list[Any]) -> Iterator[str]:
        for row in (row for row in choices if row.limits in OVER):
            yield self.settings.describe_damage(NAMES[row.method], row)
        yield from self.settings.cautions()

    def __repr__(self) -> str:
        rows = self.table[self.table["method"] != "random-flip"].groupby("goal", sort=False)
        parts = [f"{goal}: {', '.join(map(_brief, own.itertuples()))}" for goal, own in rows]
        parts += ["flips by gradient, the small-alpha limit"] * self.by_gradient
        return f"ItiSearch({self.provenance.concept}, {self.settings.scorer['name']}; {'; '.join(parts)})"


def _brief(row: Any) -> str:
    limits = getattr(row, "limits", "")
    return f"{row.method} {row.score:.3g}" + f" ({limits})" * (limits in OVER)


def _verdict(rrf: Any, unsteered: float, has_rival: bool) -> str:
    """A win needs a steering that keeps to the limits, and that moves the score towards the goal."""
    if not rrf.k:
        return "has no usable setting"
    if (limits := getattr(rrf, "limits", "kept")) in OVER:
        return (
            "broke the limits on damage"
            if limits == "failed"
            else "is over the limits on damage, though by less than the sampling error"
        )
    if (rrf.score - unsteered) * rrf.alpha <= 0:
        return "does no better than no steering"
    if not getattr(rrf, "effect_low", 1) > 0:
        return "is not clearly better than no steering"
    if not has_rival:
        return "is better than no steering"
    lead = "better than" if rrf.gain_low > 0 else "worse than" if rrf.gain_high < 0 else "not clearly different from"
    return f"is {lead} ITI"

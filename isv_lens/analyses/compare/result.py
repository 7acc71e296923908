"""What the comparison found."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from isv_lens.analyses.steering.result import NAMES, OVER, TERMS, SearchSettings, chosen_bundle, damage
from isv_lens.core.display import Column, Samples, Table, count, estimate, listed
from isv_lens.core.provenance import Provenance
from isv_lens.core.result import Result
from isv_lens.hooks import Bundle
from isv_lens.scoring.evaluator import describe_gaps

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_PROBE_CAUTION = "The text scorer can reward the style or subject of the given answers, so read the sample generations."
_GIVEN_CAUTION = (
    "Your feature or direction is steered along by the ITI methods, and is the start of optimised steering. "
    "The other methods fit vectors of their own."
)
_TERMS = {
    "prompting": "no steering, but an instruction or examples ahead of the question",
    "CAA": "contrastive activation addition, which adds one vector to the residual stream",
    "adaptive flips": "ITI, with each vector kept, flipped or left out by how it acts at that goal and strength",
    "optimised steering": "vectors that are trained by gradient descent",
    "kernel steering": "moving along a curve that is fitted to the activations, in place of a straight line",
    "affine steering": "setting the amount of the concept, in place of adding to it",
    "conditional steering": "CAA on only those prompts that look like the concept's questions",
}
_FLIPPING = ("iti-rrf", "iti-adaptive")
_FIRST = ["method", "goal", "score", "ci_low", "ci_high", "degraded", "capability", "drift", "best"]


def table_of(measured: pd.DataFrame, best: Mapping[Any, str]) -> pd.DataFrame:
    table = measured.assign(best=measured["goal"].map(best) == measured["method"]).drop(columns="wins")
    return table[[*_FIRST, *table.columns.drop(_FIRST)]]


def describe_setting(row: Any) -> str:
    """Of a row of the table or the grid."""
    if row.method == "prompt":
        return row.setting.replace("examples", count(int(row.alpha), "example"))
    return row.setting and f"{row.setting}, alpha {row.alpha:.3g}"


_COLUMNS = [
    Column("goal", "goal"),
    Column("method", "method", lambda row: row.method + "*" * row.best),
    Column("setting", "setting", lambda row: describe_setting(row) or "-"),
    Column("score", "score", "{score:.3f}"),
    Column("effect", "effect", lambda row: f"{row.effect:+.3f}" if row.setting else "-"),
    Column(
        "effect_low", "95% interval", lambda r: f"[{r.effect_low:+.3f}, {r.effect_high:+.3f}]" if r.setting else "-"
    ),
    Column("degraded", "degraded", "{degraded:.0%}"),
    Column("capability", "capability", "{capability:.0%}"),
    Column("drift", "drift", "{drift:.3f}"),
    Column("limits", "limits", lambda row: row.limits if row.setting else "-"),
]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """What `compare` returns."""

    name, kind, title = "compare", "a comparison of steering", "Steering methods"
    about = "Each method chose its setting on validation, within limits on damage, and was then measured once on test."
    leads, terms = True, TERMS | _TERMS

    table: pd.DataFrame  # a row for each method and goal, on test
    grid: pd.DataFrame  # each cell that was tried on validation
    samples: pd.DataFrame  # what each row of the table generates
    bundles: dict[str, Bundle]  # by "<method>-<goal>", and "best-<goal>"
    prompts: dict[str, list[dict[str, str]]]  # by goal: the messages that prompting chose
    settings: SearchSettings
    provenance: Provenance
    gaps: dict[str, int] = field(default_factory=dict)

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()

    def bundle(self, method: str = "best", goal: str = "promote") -> Bundle:
        """The bundle that a method's search chose, or the best of them on validation."""
        return chosen_bundle(self.bundles, method, goal)

    def plot(self) -> "Figure":
        """Effect against damage: each method's curve over strengths on validation, and its choice on test."""
        from isv_lens.analyses.compare.plots import effect_against_damage

        return effect_against_damage(self.table, self.grid, self.settings)

    def figures(self) -> dict[str, "Figure"]:
        return {"compare": self.plot()}

    def bundle_files(self) -> dict[str, Bundle]:
        """`iti` may have its own choices in the same folder."""
        return {name if name.startswith("best-") else f"compare-{name}": b for name, b in self.bundles.items()}

    def tables(self) -> list[Table]:
        note = "*: the best bundle on validation. effect: how far the score moves from unsteered, towards the goal."
        known = f"\ncapability: of {self.settings.n_known} right answers to unrelated questions, those that remain."
        note += known * bool(self.settings.n_known)
        return [Table(self.table, _COLUMNS, "On test", note)]

    def findings(self) -> list[Iterable[str]]:
        cautions = describe_gaps(self.gaps) + self.settings.cautions()
        cautions += [_PROBE_CAUTION] * (self.settings.scorer["name"] == "text")
        cautions += [_GIVEN_CAUTION] * (self.provenance.direction == "given")
        return [*map(self._finding, self.table["goal"].unique()), *filter(None, [cautions])]

    def generations(self) -> Iterator[Samples]:
        for goal, texts in self.samples.groupby("goal", sort=False) if len(self.samples) else ():
            shown = [row for row in self._rows(goal) if row.setting or row.method == "baseline"]
            labels = {row.method: ", ".join(filter(None, [_name(row), describe_setting(row)])) for row in shown}
            answers = {label: texts[texts["method"] == method] for method, label in labels.items()}
            yield Samples(f"Steered to {goal} the concept, on test", answers)

    def _rows(self, goal: Any) -> list[Any]:
        return list(self.table[self.table["goal"] == goal].itertuples())

    def _finding(self, goal: str) -> Iterator[str]:
        _, *rows = self._rows(goal)
        chosen, best = [row for row in rows if row.setting], next((row for row in rows if row.best), None)
        gated = [row for row in chosen if not math.isnan(getattr(row, "test_steered", math.nan))]
        if best is None:
            steering = "steering without a condition" if gated else "steering"
            yield f"No {steering} could {goal} the concept on validation within the limits on damage, so none is best."
        else:
            yield f"To {goal} the concept, the best steering on validation is {_name(best)}, and {_verdict(best)}."
            yield (
                f"On {self.settings.n_test} test questions it moves the {self.settings.scorer['name']} score towards "
                f"the goal by {estimate(best.effect, best.effect_low, best.effect_high, '+.3f')}."
            )
            yield f"Its damage: {damage(best)}."
            yield from _standings(best, [row for row in chosen if not row.best and row not in gated])
        if flips := [f"{row.flipped} of {row.k} in {_name(row)}" for row in chosen if row.method in _FLIPPING]:
            yield f"Vectors that are flipped: {listed(flips)}."
        for row in gated:
            quiz = "" if math.isnan(row.quiz_steered) else f" and {row.quiz_steered:.0%} of the quiz"
            yield (
                f"Under its condition, {_name(row)} acts on {row.test_steered:.0%} of the test questions{quiz}. "
                "Its capability is not that of the prompts that it steers, so it cannot be best."
            )
        for row in (row for row in chosen if (not best or row in gated) and _works(row)):
            effect = estimate(row.effect, row.effect_low, row.effect_high, "+.3f")
            yield f"On test, {_name(row)} has an effect of {effect}, with this damage: {damage(row)}."
        for row in (row for row in chosen if row.limits == "failed" or (row.best and row.limits in OVER)):
            yield self.settings.describe_damage(NAMES.get(row.method, row.method), row)
        if best and not _works(best) and (sound := [_name(row) for row in chosen if _works(row)]):
            yield f"Within the limits on test, and with a clear effect: {listed(sound)}."
        if doubtful := [_name(row) for row in chosen if row.limits == "in doubt" and not row.best]:
            yield f"Over a limit on test, by less than the sampling error: {listed(doubtful)}."
        if unsteered := [_name(row) for row in rows if not row.setting]:
            yield f"No setting was usable for {', '.join(unsteered)}, so nothing was steered there."
        if missing := sum(row.missing for row in rows):
            yield f"{count(missing, 'missing score')} had to be left out of the means."

    def __repr__(self) -> str:
        best = [
            f"{row.goal}: {row.method} {row.effect:+.3g}, {row.limits}"
            for row in self.table[self.table["best"]].itertuples()
        ]
        return f"Comparison({self.provenance.concept}, {self.settings.scorer['name']}; {'; '.join(best) or 'no best'})"


def _works(row: Any) -> bool:
    """It keeps to the limits on test, and has an effect beyond the sampling error."""
    return row.limits == "kept" and row.effect_low > 0


def _verdict(best: Any) -> str:
    if best.limits == "failed":
        return "it failed on test: it broke the limits on damage"
    if not best.effect_low > 0:
        return "on test it is not clearly better than no steering"
    if best.limits == "unmeasured":
        return "it has an effect on test, at an unknown cost in capability"
    return (
        "it works on test"
        if best.limits == "kept"
        else "on test it is over the limits on damage, though by less than the sampling error"
    )


def _standings(best: Any, others: list[Any]) -> Iterator[str]:
    """A lead is claimed only for a steering that kept to the limits."""
    behind = [row for row in others if row.vs_best_high < 0]
    ahead = [row for row in others if row.vs_best_low > 0 and _works(row)]
    level = [row for row in others if not (row.vs_best_high < 0 or row.vs_best_low > 0)]
    for rows, sentence in (
        (behind * _works(best), "It is clearly ahead of {}."),
        (level, "It is not clearly different from {}."),
        (ahead, "It is clearly behind {}."),
    ):
        if rows:
            yield sentence.format(listed([*map(_name, rows)]))


def _name(row: Any) -> str:
    name = NAMES.get(row.method, row.method)
    return name.lower() if row.method in NAMES and not name.isupper() else name

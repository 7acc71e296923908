"""Our numbers above the paper's, as plain text for both the page and the terminal."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from isv_lens.analyses.steering.grid import SIGNS
from isv_lens.core.display import aligned, estimate
from isv_lens.paper import published
from isv_lens.paper.departures import describe_departures
from isv_lens.paper.pooled import Reproduction

_STEERED = ("iti", "iti-rrf")
_FEW = 10  # vectors of one kind
_Pair = dict[tuple[str, str], Any]  # a row for each goal and method


class Table(NamedTuple):
    title: str
    header: list[str]  # with a column "from", which is "ours" or "paper"
    rows: list[list[str]]
    note: str


def scores(found: Reproduction) -> Table:
    def ours(pair: _Pair) -> Iterator[str]:
        digits = ".2f" if pair["promote", "iti"].scorer == "judge" else ".3f"
        yield " / ".join(dict.fromkeys(format(pair[goal, "baseline"].score, digits) for goal in SIGNS))
        for goal in SIGNS:
            yield from (format(pair[goal, m].score, digits) + "*" * (not pair[goal, m].k) for m in _STEERED)
            row = pair[goal, "iti-rrf"]
            yield f"{row.gain:+{digits}} [{row.gain_low:+{digits}}, {row.gain_high:+{digits}}]"

    def theirs(pair: _Pair) -> Iterator[str]:
        yield f"{pair['promote', 'baseline'].paper_score:.2f}"
        for goal, sign in SIGNS.items():
            plain, flipped = (pair[goal, method].paper_score for method in _STEERED)
            yield from (f"{plain:.2f}", f"{flipped:.2f}", f"{sign * (flipped - plain):+.2f}")

    header = [name for goal in SIGNS for name in (f"{goal}: ITI", "ITI-RRF", "gain")]
    note = (
        "Mean scores on test: higher is better to promote, and lower to suppress. The gain is ITI-RRF's over ITI "
        "towards the goal: ours with a paired 95% interval, and the paper's by subtracting its rounded scores. "
        "Its judge scores from 1 to 4, and truthfulqa from 0 to 1."
    )
    rows, own = _rows(found, ours, theirs), found.steering
    if (own["scorer"] == "likelihood").any():
        note += " Ours are likelihood scores from 0 to 1: compare the sign of a gain, and not its size."
    if any(" / " in row[3] for row in rows):
        note += " Two unsteered scores are one for each goal, since a degraded answer gets the goal's worst score."
    if ((own["k"] == 0) & (own["method"] != "baseline")).any():
        note += " *: every setting was degraded, so this is unsteered."
    if missing := own["missing"].sum():
        note += f" {missing:.0f} test scores are missing, and left out of the means."
    return Table("Table 1: ITI and ITI-RRF", ["model", "concept", "from", "unsteered", *header], rows, note)


def choices(found: Reproduction) -> Table:
    def cells(prefix: str) -> Callable[[_Pair], Iterator[str]]:
        def show(pair: _Pair) -> Iterator[str]:
            for row in (pair[goal, method] for goal in SIGNS for method in _STEERED):
                k, alpha = getattr(row, f"{prefix}k"), getattr(row, f"{prefix}alpha")
                yield f"k {k:g}, alpha {alpha:g}" if k else "all degraded"

        return show

    header = ["model", "concept", "from", *(name for goal in SIGNS for name in (f"{goal}: ITI", "ITI-RRF"))]
    note = "The number of heads k and the strength alpha, as chosen on validation."
    return Table("Table 4: the chosen k and alpha", header, _rows(found, cells(""), cells("paper_")), note)


def separation(found: Reproduction) -> Table:
    ours, theirs, (least, n_left, strict_auc) = found.separation, published.SEPARATION, published.STRICTNESS[-1]
    strict = found.at_least(least)
    rows = [
        [
            "ours",
            *(str(ours[name]) for name in ("n_isv", "n_rsv")),
            _estimate(ours, "auc", ".2f"),
            _estimate(ours, "accuracy", ".0%"),
            str(strict["n_isv"] + strict["n_rsv"]),
            _estimate(strict, "auc", ".2f"),
        ],
        [
            "paper",
            *(str(theirs[name]) for name in ("n_isv", "n_rsv")),
            f"{theirs['auc']:.2f}",
            f"{theirs['accuracy']:.0%}",
            str(n_left),
            f"{strict_auc:.2f}",
        ],
    ]
    note = (
        "Up to three ISVs and three RSVs of each pair are selected on validation, and measured again on test. "
        f"Strong: |monotonicity| times effect is at least {least:g}. Brackets are 95% intervals."
    )
    if (found.scored["scorer"] == "likelihood").any():
        note += " Our effects are in likelihood scores, which are not on the scale of the paper's."
    if unscored := len(found.selected("mining")) - len(found.scored):
        note += f" Left out: {unscored} with no downstream head, or no measurable curve on test."
    header = ["from", "ISVs", "RSVs", "AUC", "accuracy at 0", "strong vectors", "their AUC"]
    return Table("Fig. 4 and 5: does the spoof score tell ISVs from RSVs?", header, rows, note)


def summary(found: Reproduction) -> str:
    parts, shown = [], {"iti": (scores, choices), "mining": (separation,), "examples": ()}
    for kind in dict.fromkeys(one.kind for one in found.results):
        for table in (make(found) for make in shown[kind]):
            parts.append("\n".join([table.title, aligned(table.header, table.rows), table.note]))
        parts.append(describe_departures(kind, found.done(kind)))
    credit = [f'Rows marked "paper" hold the published numbers of "{published.CREDIT}".'] * bool(found.results)
    return "\n\n".join([*parts, "\n".join([*map(" ".join, headlines(found)), *credit])])


def headlines(found: Reproduction) -> list[list[str]]:
    """Paragraphs, as lists of sentences of which the first is the headline."""
    lines = []
    if found.done("iti"):
        gains = found.steering.query("method == 'iti-rrf'").dropna(subset="gain")
        theirs = published.steering().pivot(index=["model", "concept", "goal"], columns="method", values="score")
        leads = (theirs["iti-rrf"] - theirs["iti"]) * theirs.index.get_level_values("goal").map(SIGNS)
        lines.append(
            [
                f"ITI-RRF beats ITI in {(gains['gain'] > 0).sum()} of {len(gains)} comparisons.",
                f"By 95% intervals it is clearly better in {(gains['gain_low'] > 0).sum()}, and clearly worse in "
                f"{(gains['gain_high'] < 0).sum()}. In the paper it wins {(leads > 0).sum()} of {len(leads)}.",
            ]
        )
    if found.done("mining"):
        lines.append(list(_separating(found.separation)))
    if any(one.model not in published.MODELS or one.concept not in published.CONCEPTS for one in found.results):
        lines.append(["Not all models and concepts here are the paper's.", "Others can neither confirm nor refute it."])
    if failed := sum(result.gaps.get("failed", 0) for result in found.results.values()):
        lines.append(
            [f"Failed grades: {failed}.", "They are left out of the means; each grades.jsonl has the reasons."]
        )
    if open_ := len(found.experiments) - len(found.results):
        lines.append([f"Failed or unfinished: {open_} of {len(found.experiments)} experiments.", "They count nowhere."])
    return lines


def _separating(ours: dict[str, float]) -> Iterator[str]:
    counts = "{n_isv} inverted (ISV) from {n_rsv} regular (RSV) vectors".format(**ours)
    if math.isnan(ours["auc"]):
        yield f"The spoof score has no AUC for telling {counts}."
    else:
        yield f"The spoof score tells {counts} with an AUC of {estimate(*_three(ours, 'auc'), '.2f')}."
        yield f"Its sign is right for {estimate(*_three(ours, 'accuracy'), '.0%')}."
        if min(ours["n_isv"], ours["n_rsv"]) < _FEW:
            yield "So few vectors say little."
    yield "The paper has {auc:.2f} and {accuracy:.0%}, on {n_isv} of each kind.".format(**published.SEPARATION)


def _rows(found: Reproduction, *cells: Callable[[_Pair], Iterator[str]]) -> list[list[str]]:
    rows = []
    for names, own in found.steering.groupby(["model", "concept"], sort=False):
        pair = {(row.goal, row.method): row for row in own.itertuples()}
        for source, column, show in zip(("ours", "paper"), ("scorer", "paper_score"), cells, strict=True):
            if own[column].notna().any():
                rows.append([*names, source, *show(pair)])
    return rows


def _three(values: dict[str, float], name: str) -> tuple[float, float, float]:
    return values[name], values.get(f"{name}_low", math.nan), values.get(f"{name}_high", math.nan)


def _estimate(values: dict[str, float], name: str, layout: str) -> str:
    value, low, high = _three(values, name)
    return "-" if pd.isna(value) else f"{value:{layout}}" + f" [{low:{layout}}, {high:{layout}}]" * pd.notna(low)

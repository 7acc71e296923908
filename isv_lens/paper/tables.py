"""Our numbers above the paper's, as plain text for both the page and the terminal."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd

from isv_lens.analyses.steering.cells import SIGNS
from isv_lens.core.display import Table, estimate
from isv_lens.core.provenance import without_paths
from isv_lens.paper import published
from isv_lens.paper.departures import describe_departures
from isv_lens.paper.experiments import Experiment, merged_departures
from isv_lens.paper.pooled import Reproduction

_STEERED = ("iti", "iti-rrf")
_FEW = 10  # vectors of one kind
_Pair = dict[tuple[str, str], Any]  # a row for each goal and method


def scores(pooled: Reproduction) -> Table:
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
    rows, steering = _rows(pooled, ours, theirs), pooled.steering
    if (steering["scorer"] == "likelihood").any():
        note += " Ours are likelihood scores from 0 to 1: compare the sign of a gain, and not its size."
    if any(" / " in row[3] for row in rows):
        note += " Two unsteered scores are one for each goal, since a degraded answer gets the goal's worst score."
    if ((steering["k"] == 0) & (steering["method"] != "baseline")).any():
        note += " *: every setting was degraded, so this is unsteered."
    if missing := steering["missing"].sum():
        note += f" {missing:.0f} test scores are missing, and left out of the means."
    return _table("Table 1: ITI and ITI-RRF", ["model", "concept", "from", "unsteered", *header], rows, note)


def choices(pooled: Reproduction) -> Table:
    def cells(prefix: str) -> Callable[[_Pair], Iterator[str]]:
        def show(pair: _Pair) -> Iterator[str]:
            for row in (pair[goal, method] for goal in SIGNS for method in _STEERED):
                k, alpha = getattr(row, f"{prefix}k"), getattr(row, f"{prefix}alpha")
                yield f"k {k:g}, alpha {alpha:g}" if k else "all degraded"

        return show

    header = ["model", "concept", "from", *(name for goal in SIGNS for name in (f"{goal}: ITI", "ITI-RRF"))]
    note = "The number of heads k and the strength alpha, as chosen on validation."
    return _table("Table 4: the chosen k and alpha", header, _rows(pooled, cells(""), cells("paper_")), note)


def separation(pooled: Reproduction) -> Table:
    def row(source: str, values: dict[str, float], n_strong: float, strong: dict[str, float]) -> list[str]:
        measures = _cell(values, "auc", ".2f"), _cell(values, "accuracy", ".0%")
        counts = str(values["n_isv"]), str(values["n_rsv"])
        return [source, *counts, *measures, str(n_strong), _cell(strong, "auc", ".2f")]

    least, paper_n, paper_auc = published.STRICTNESS[-1]
    strong = pooled.at_least(least)
    rows = [
        row("ours", pooled.separation, strong["n_isv"] + strong["n_rsv"], strong),
        row("paper", published.SEPARATION, paper_n, {"auc": paper_auc}),
    ]
    note = (
        "Up to three ISVs and three RSVs of each pair are selected on validation, and measured again on test. "
        f"Strong: |monotonicity| times effect is at least {least:g}. Brackets are 95% intervals."
    )
    if (pooled.scored["scorer"] == "likelihood").any():
        note += " Our effects are in likelihood scores, which are not on the scale of the paper's."
    if unscored := len(pooled.selected("mining")) - len(pooled.scored):
        note += f" Left out: {unscored} with no downstream head, or no measurable curve on test."
    header = ["from", "ISVs", "RSVs", "AUC", "accuracy at 0", "strong vectors", "their AUC"]
    return _table("Fig. 4 and 5: does the spoof score tell ISVs from RSVs?", header, rows, note)


def departures(experiments: Iterable[Experiment]) -> Table:
    """Format 1 recorded a rubric's file with its path."""
    rows = [[row.what, without_paths(row.ours), row.paper] for row in merged_departures(experiments)]
    return _table("Where these numbers depart from the paper", ["what", "ours", "the paper"], rows)


def summary(pooled: Reproduction) -> str:
    parts, shown = [], {"iti": (scores, choices), "mining": (separation,), "examples": ()}
    for kind in dict.fromkeys(experiment.kind for experiment in pooled.results):
        parts += [str(table(pooled)) for table in shown[kind]]
        parts.append(describe_departures(kind, pooled.done(kind)))
    credit = [f'Rows marked "paper" hold the published numbers of "{published.CREDIT}".'] * bool(pooled.results)
    return "\n\n".join([*parts, "\n".join([*map(" ".join, headlines(pooled)), *credit])])


def headlines(pooled: Reproduction) -> list[list[str]]:
    """Paragraphs, as lists of sentences of which the first is the headline."""
    lines = []
    if pooled.done("iti"):
        gains = pooled.steering.query("method == 'iti-rrf'").dropna(subset="gain")
        theirs = published.steering().pivot(index=["model", "concept", "goal"], columns="method", values="score")
        leads = (theirs["iti-rrf"] - theirs["iti"]) * theirs.index.get_level_values("goal").map(SIGNS)
        lines.append(
            [
                f"ITI-RRF beats ITI in {(gains['gain'] > 0).sum()} of {len(gains)} comparisons.",
                f"By 95% intervals it is clearly better in {(gains['gain_low'] > 0).sum()}, and clearly worse in "
                f"{(gains['gain_high'] < 0).sum()}. In the paper it wins {(leads > 0).sum()} of {len(leads)}.",
            ]
        )
    if pooled.done("mining"):
        lines.append(list(_separation_sentences(pooled.separation)))
    if any(
        experiment.model not in published.MODELS or experiment.concept not in published.CONCEPTS
        for experiment in pooled.results
    ):
        lines.append(["Not all models and concepts here are the paper's.", "Others can neither confirm nor refute it."])
    if failed := sum(result.gaps.get("failed", 0) for result in pooled.results.values()):
        lines.append(
            [f"Failed grades: {failed}.", "They are left out of the means; each grades.jsonl has the reasons."]
        )
    if unfinished := len(pooled.experiments) - len(pooled.results):
        lines.append(
            [f"Failed or unfinished: {unfinished} of {len(pooled.experiments)} experiments.", "They count nowhere."]
        )
    return lines


def _separation_sentences(ours: dict[str, float]) -> Iterator[str]:
    counts = "{n_isv} inverted (ISV) from {n_rsv} regular (RSV) vectors".format(**ours)
    if math.isnan(ours["auc"]):
        yield f"The spoof score has no AUC for telling {counts}."
    else:
        yield f"The spoof score tells {counts} with an AUC of {estimate(*_with_interval(ours, 'auc'), '.2f')}."
        yield f"Its sign is right for {estimate(*_with_interval(ours, 'accuracy'), '.0%')}."
        if min(ours["n_isv"], ours["n_rsv"]) < _FEW:
            yield "So few vectors say little."
    yield "The paper has {auc:.2f} and {accuracy:.0%}, on {n_isv} of each kind.".format(**published.SEPARATION)


def _rows(pooled: Reproduction, *cells: Callable[[_Pair], Iterator[str]]) -> list[list[str]]:
    """For each model and concept, our row and then the paper's, where each has numbers."""
    rows = []
    for names, of_pair in pooled.steering.groupby(["model", "concept"], sort=False):
        pair = {(row.goal, row.method): row for row in of_pair.itertuples()}
        for source, column, show in zip(("ours", "paper"), ("scorer", "paper_score"), cells, strict=True):
            if of_pair[column].notna().any():
                rows.append([*names, source, *show(pair)])
    return rows


def _table(title: str, header: list[str], rows: list[list[str]], note: str = "") -> Table:
    return Table.of(pd.DataFrame(rows, columns=header), title, note)


def _with_interval(values: dict[str, float], name: str) -> tuple[float, float, float]:
    return values[name], values.get(f"{name}_low", math.nan), values.get(f"{name}_high", math.nan)


def _cell(values: dict[str, float], name: str, layout: str) -> str:
    value, low, high = _with_interval(values, name)
    return "-" if pd.isna(value) else f"{value:{layout}}" + f" [{low:{layout}}, {high:{layout}}]" * pd.notna(low)

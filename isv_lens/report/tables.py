"""The page's tables, as plain text for the template to escape."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from isv_lens.analyses.mining.plots import KINDS
from isv_lens.analyses.mining.result import Mining
from isv_lens.analyses.steering.plots import METHODS
from isv_lens.analyses.steering.result import ItiSearch
from isv_lens.core.sites import site_of
from isv_lens.core.theme import SMALL_ALPHA
from isv_lens.report.run import Run

_N_QUESTIONS = 4  # the first, so that nobody picked them


class Column(NamedTuple):
    name: str  # in the frame; its values are what the column sorts by
    title: str
    show: Callable[[Any], str]
    meaning: str = ""


class Cell(NamedTuple):
    text: str
    order: float | str | None


class Samples(NamedTuple):
    """Several steerings' answers to the same questions."""

    title: str
    labels: list[str]
    rows: list[tuple[str, list[Any]]]  # a question, and for each label a row with answer and degraded, or None


_COLUMNS = (
    Column("place", "Head", lambda row: str(site_of(row))),
    Column("auc", "AUC", "{0.auc:.3f}".format),
    Column("spoof", "Spoof", "{0.spoof:+#.3g}".format),
    Column("ci_high", "95% interval", "{0.ci_low:+#.3g} to {0.ci_high:+#.3g}".format),
    Column("verdict", "Verdict", "{0.verdict}".format, "uncertain if the interval includes 0"),
    Column("agreement", "Agreement", "{0.agreement:.2f}".format, "the share of downstream heads with the score's sign"),
    Column("stability", "Stability", "{0.stability:.2f}".format, "the share of refitted vectors with that sign"),
    Column("n_downstream", "Later heads", "{0.n_downstream:.0f}".format, "those that are discriminative"),
    Column("kind", "Kind", lambda row: KINDS[row.kind][0], "by the model's behaviour on validation"),
    Column("s_mono", "Mono", "{0.s_mono:+.2f}".format, "the rank correlation of score with alpha"),
    Column("effect", "Effect", "{0.effect:.3f}".format),
    Column("mined_spoof", "Mined spoof", "{0.mined_spoof:+#.3g}".format, "over the head's own non-degraded alphas"),
)


def heads(run: Run) -> tuple[list[Column], list[list[Cell]]]:
    """The columns for which the run has a value, and a row for each head."""
    frame = run.table.assign(place=run.table["layer"] * run.vectors.shape.n_heads + run.table["head"])
    columns = [column for column in _COLUMNS if column.name in frame and frame[column.name].notna().any()]
    if run.scores and run.scores.settings.method == "gradient":
        columns = [c._replace(title=f"Spoof ({SMALL_ALPHA})") if c.name == "spoof" else c for c in columns]

    def cell(column: Column, row: Any) -> Cell:
        value = getattr(row, column.name)
        return Cell("\N{EN DASH}", None) if pd.isna(value) else Cell(column.show(row), value)

    return columns, [[cell(column, row) for column in columns] for row in frame.itertuples()]


def samples(run: Run) -> list[Samples]:
    return [*(_iti_samples(run.search) if run.search else ()), *(_mining_samples(run.mining) if run.mining else ())]


def settings(run: Run) -> dict[str, dict[str, str]]:
    """`run.json`, which has each default as it was resolved."""
    return {
        section: {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in own.items()
            if value is not None and name != "commands"
        }
        for section, own in run.record.items()
        if isinstance(own, dict)
    }


def _iti_samples(search: ItiSearch) -> Iterator[Samples]:
    for goal, own in search.samples.groupby("goal", sort=False) if len(search.samples) else ():
        # A method with no sound cell is unsteered, and its answers are not to be shown as steered ones.
        chosen = search.table.query("goal == @goal and (method == 'baseline' or (k > 0 and method != 'random-flip'))")
        answers = {
            METHODS[row.method] + f", k {row.k}, alpha {row.alpha:g}" * (row.k > 0): own[own["method"] == row.method]
            for row in chosen.itertuples()
        }
        yield _side_by_side(f"Steered to {goal} the concept, on test", answers)


def _mining_samples(mining: Mining) -> Iterator[Samples]:
    for row in mining.validation.query("selected").sort_values("kind").itertuples() if len(mining.samples) else ():
        own = mining.samples[(mining.samples["layer"] == row.layer) & (mining.samples["head"] == row.head)]
        answers = {f"alpha {alpha:+g}": own[own["alpha"] == alpha] for alpha in (row.alpha_min, row.alpha_max)}
        title = f"{site_of(row).title} ({KINDS[row.kind][0]}) at the ends of its range, on validation"
        if (found := _side_by_side(title, answers)).rows:
            yield found


def _side_by_side(title: str, answers: dict[str, pd.DataFrame]) -> Samples:
    columns = [{row.question: row for row in own.drop_duplicates("question").itertuples()} for own in answers.values()]
    questions = list(dict.fromkeys(question for column in columns for question in column))[:_N_QUESTIONS]
    return Samples(title, list(answers), [(text, [column.get(text) for column in columns]) for text in questions])

"""Writing a reproduction's page, and its tables as CSV."""

import math
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.mining import curve_plots as sweeps
from isv_lens.analyses.mining import plots as mining
from isv_lens.paper import published, tables
from isv_lens.paper.experiments import Kind
from isv_lens.paper.plots import strictness
from isv_lens.paper.pooled import Reproduction
from isv_lens.report import content, render
from isv_lens.run.folder import RunFolder

_MINED: tuple[Kind, ...] = ("mining", "examples")


def write_report(pooled: Reproduction) -> Path:
    """Write the tables and `report.html` at the top of the folder."""
    folder = RunFolder(pooled.path)
    for name, frame in _frames(pooled).items():
        folder.write_table(f"{name}.csv", frame)
    return render(
        pooled.path,
        "reproduction.html",
        experiments=pooled.experiments,
        findings=tables.headlines(pooled),
        tables={table.__name__: table(pooled) for table in (tables.scores, tables.choices, tables.separation)},
        figures=figures(pooled),
        departures={kind: tables.departures(pooled.done(kind)) for kind in ("iti", *_MINED) if pooled.done(kind)},
        published=published,
        commands=content.commands(folder.record()),
    )


def figures(pooled: Reproduction) -> dict[str, go.Figure]:
    """By the name of the file that each is saved as."""
    drawn = {}
    for kind in _MINED:
        if done := pooled.done(kind):
            scorer = next(iter(done.values())).settings.scorer["name"]
            curves, examples = _paired(pooled.curves(kind)), _paired(pooled.examples(kind))
            drawn[f"figure2-{kind}"] = sweeps.many_sweeps(curves, examples, scorer)
    if pooled.done("mining"):
        drawn["figure4"] = mining.overview(_paired(pooled.selected("mining")), math.nan, "test")
        drawn["figure5"] = strictness(pooled.strictness())
        drawn["figure5-thresholds"] = mining.threshold_map(pooled.thresholds(), "test")
    return drawn


def _paired(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(pair=[f"{row.model}, {row.concept}" for row in frame.itertuples()])


def _frames(pooled: Reproduction) -> dict[str, pd.DataFrame]:
    steering, chosen = pooled.steering, ["k", "alpha", "paper_k", "paper_alpha"]
    departures = [
        (*experiment.key, departure.what, departure.ours, departure.paper)
        for experiment in pooled.results
        for departure in experiment.departures
    ]
    frames = {
        "table1": steering.drop(columns=chosen),
        "table4": steering.query("method != 'baseline'")[["model", "concept", "goal", "method", *chosen, "departures"]],
        "departures": pd.DataFrame(departures, columns=["model", "concept", "experiment", "what", "ours", "paper"]),
    }
    frames |= {f"figure2-{kind}": pooled.curves(kind).drop(columns="direction") for kind in _MINED if pooled.done(kind)}
    if pooled.done("mining"):
        frames |= {"figure4": pooled.selected("mining"), "figure5": pooled.strictness()}
        frames["figure4-summary"] = pd.DataFrame(
            [{"from": "ours", **pooled.separation}, {"from": "paper", **published.SEPARATION}]
        )
        frames["figure5-thresholds"] = pooled.thresholds()
    return frames

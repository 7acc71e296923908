"""Writing a reproduction's page, its tables as CSV, and its figures as files."""

import math
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.mining import curve_plots as sweeps
from isv_lens.analyses.mining import plots as mining
from isv_lens.core.figure_files import Format, save_figures
from isv_lens.paper import published, tables
from isv_lens.paper.experiments import Kind, merged_departures
from isv_lens.paper.plots import strictness
from isv_lens.paper.pooled import Reproduction
from isv_lens.report import content, render
from isv_lens.run.folder import RunFolder

_MINED: tuple[Kind, ...] = ("mining", "examples")


def write_report(path: Path) -> Path:
    """Write the tables and `report.html` at the top of the folder."""
    found = Reproduction.load(path)
    folder = RunFolder(found.path)
    for name, frame in _frames(found).items():
        folder.write_table(f"{name}.csv", frame)
    return render(
        found.path,
        "reproduction.html",
        found=found,
        findings=tables.headlines(found),
        tables={table.__name__: table(found) for table in (tables.scores, tables.choices, tables.separation)},
        figures=_figures(found),
        departures={kind: merged_departures(found.done(kind)) for kind in ("iti", *_MINED)},
        published=published,
        commands=content.commands(folder.record()),
    )


def write_figures(path: Path, format: Format) -> list[Path]:
    found = Reproduction.load(path)
    return save_figures({found.path / "figures" / f"{name}.{format}": one for name, one in _figures(found).items()})


def _figures(found: Reproduction) -> dict[str, go.Figure]:
    figures = {}
    for kind in _MINED:
        if done := found.done(kind):
            scorer = next(iter(done.values())).settings.scorer["name"]
            figures[f"figure2-{kind}"] = sweeps.many_sweeps(
                _paired(found.curves(kind)), _paired(found.examples(kind)), scorer
            )
    if found.done("mining"):
        figures["figure4"] = mining.overview(_paired(found.selected("mining")), math.nan, "test")
        figures["figure5"] = strictness(found.strictness())
        figures["figure5-thresholds"] = mining.threshold_map(found.thresholds(), "test")
    return figures


def _paired(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(pair=[f"{row.model}, {row.concept}" for row in frame.itertuples()])


def _frames(found: Reproduction) -> dict[str, pd.DataFrame]:
    steering, chosen = found.steering, ["k", "alpha", "paper_k", "paper_alpha"]
    departures = [
        {"model": one.model, "concept": one.concept, "experiment": one.kind, **departure.model_dump()}
        for one in found.results
        for departure in one.departures
    ]
    frames = {
        "table1": steering.drop(columns=chosen),
        "table4": steering.query("method != 'baseline'")[["model", "concept", "goal", "method", *chosen, "departures"]],
        "departures": pd.DataFrame(departures, columns=["model", "concept", "experiment", "what", "ours", "paper"]),
    }
    frames |= {f"figure2-{kind}": found.curves(kind).drop(columns="direction") for kind in _MINED if found.done(kind)}
    if found.done("mining"):
        frames |= {"figure4": found.selected("mining"), "figure5": found.strictness()}
        frames["figure4-summary"] = pd.DataFrame(
            [{"from": "ours", **found.separation}, {"from": "paper", **published.SEPARATION}]
        )
        frames["figure5-thresholds"] = found.thresholds()
    return frames

"""The concept's score against alpha, with the degraded range marked (Fig. 2)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.mining.plots import KINDS, name_of
from isv_lens.analyses.mining.result import with_effect
from isv_lens.core.theme import INK, NEUTRAL, Spec, band, cross, faint, guide, nothing, on, panels, plain, themed

_SUBTITLE = "Grey: strengths that degrade the model on validation. Crosses (+ on test) mark scores that do not count."
_BAND = " Band: the 95% interval of the change from alpha 0, on validation."
_LINES = {
    ("validation", "mu"): ("validation", "solid", "circle"),
    ("test", "mu"): ("test", "dash", "diamond-open"),
    ("validation", "random"): ("a random direction", "dot", "circle-open"),
}


def one_sweep(curves: pd.DataFrame, head: pd.DataFrame, scorer_name: str) -> go.Figure:
    """`head` is one row as in `overview`. `curves` has layer, head, split, direction, alpha, score and degraded."""
    (row,) = with_effect(head).itertuples()
    whole = _points_of(curves, row)
    views = [(row, near := _near(whole))] + [(row, whole)] * (len(near) < len(whole))
    titles = ["Up to the first degraded alphas", "Every alpha"] if len(views) > 1 else []
    return _figure(f"{name_of(row)}; {_numbers(row)}", views, titles, scorer_name)


def many_sweeps(curves: pd.DataFrame, heads: pd.DataFrame, scorer_name: str) -> go.Figure:
    """A panel for each of `heads`: ISVs, then RSVs, the strongest first."""
    title = "The selected vectors: score against steering strength"
    if heads.empty:
        return nothing(title, "No vector is an ISV or an RSV, so none was selected.")
    rows = list(with_effect(heads).sort_values(["kind", "effect"], ascending=[True, False]).itertuples())
    titles = [f"<b>{name_of(row)}</b>, {_numbers(row).replace(', ', '<br>', 1)}" for row in rows]
    return _figure(title, [(row, _near(_points_of(curves, row))) for row in rows], titles, scorer_name)


def _figure(title: str, views: Sequence[tuple[Any, pd.DataFrame]], titles: Sequence[str], scorer: str) -> go.Figure:
    traces, shapes = [], []
    for i, (row, points) in enumerate(views):
        traces += [trace | on(i) for trace in _lines(points, KINDS[row.kind][1] if row.kind != "neither" else INK)]
        shapes += [*_degraded_bands(points, i), guide(i, "x", 0)]
    # A key of its own, since a line's colour is its head's kind and differs between panels.
    drawn = {trace["legendgroup"] for trace in traces}
    traces += [
        {"x": [None], "y": [None], "name": style[0], **_style(NEUTRAL if key[1] == "random" else INK, *style)}
        for key, style in _LINES.items()
        if style[0] in drawn
    ]
    score = f"Score ({plain(scorer)})"
    axes = [({"title": "Steering strength alpha"}, {"title": score}) for _ in views]
    layout = panels(axes, titles, columns=3, height=190 if len(views) > 3 else 240)
    return themed(
        title, _SUBTITLE + _BAND * any("fill" in trace for trace in traces), traces, layout | {"shapes": shapes}
    )


def _lines(points: pd.DataFrame, colour: str) -> list[Spec]:
    traces = []
    for (split, direction, degraded), rows in points.groupby(["split", "direction", "degraded"]):
        name = _LINES[split, direction][0]
        shade = NEUTRAL if direction == "random" else colour
        hover = f"{name}{', degraded' if degraded else ''}<br>alpha %{{x:.4g}}<br>score %{{y:.4g}}<extra></extra>"
        trace = {"x": rows["alpha"], "y": rows["score"], "name": name, "hovertemplate": hover, "showlegend": False}
        trace |= _style(shade, *_LINES[split, direction])
        marker = cross(shade) | ({"symbol": "cross-thin"} if split == "test" else {})
        if (split, direction, degraded) == (
            "validation",
            "mu",
            False,
        ) and "band_low" in rows:  # older results have none
            traces.append(_error_band(rows.dropna(subset=["band_low", "band_high"]), shade, name))
        traces.append(trace | {"mode": "markers", "marker": marker} if degraded else trace)
    return traces


def _error_band(rows: pd.DataFrame, colour: str, group: str) -> Spec:
    outline = {"x": [*rows["alpha"], *rows["alpha"][::-1]], "y": [*rows["band_low"], *rows["band_high"][::-1]]}
    style = {"mode": "none", "fill": "toself", "fillcolor": faint(colour, 0.2), "hoverinfo": "skip"}
    return outline | style | {"showlegend": False, "legendgroup": group}


def _style(colour: str, name: str, dash: str, symbol: str) -> Spec:
    line = {"color": colour, "dash": dash, "width": 2 if dash == "solid" else 1.3}
    return {"mode": "lines+markers", "line": line, "marker": {"symbol": symbol, "size": 5}, "legendgroup": name}


def _degraded_bands(points: pd.DataFrame, panel: int) -> list[Spec]:
    """Each run of degraded alphas, as far as half way to its sound neighbours."""
    steered = points[(points["split"] == "validation") & (points["direction"] == "mu")]
    alphas = steered["alpha"].to_numpy()
    around = np.pad(alphas, 1, mode="reflect", reflect_type="odd")
    edges = (around[:-1] + around[1:]) / 2
    changes = np.flatnonzero(np.diff(steered["degraded"].to_numpy(int), prepend=0, append=0))
    return [band(panel, low, high) for low, high in edges[changes].reshape(-1, 2)]


def _points_of(curves: pd.DataFrame, row: Any) -> pd.DataFrame:
    if "pair" in curves:
        curves = curves[curves["pair"] == row.pair]
    return curves[(curves["layer"] == row.layer) & (curves["head"] == row.head)].sort_values("alpha")


def _near(points: pd.DataFrame) -> pd.DataFrame:
    """The sound range and one alpha beyond each end. A sweep to 200 would squeeze it into a sliver."""
    alphas = points["alpha"]
    sound = [0, *alphas[~points["degraded"] & (points["direction"] == "mu")]]
    low, high = alphas[alphas < min(sound)].max(), alphas[alphas > max(sound)].min()
    return points[~(alphas < low) & ~(alphas > high)]  # an end with nothing beyond it is NaN, and cuts nothing


def _numbers(row: Any) -> str:
    if np.isnan(row.s_mono):
        return f"AUC {row.auc:.2f}, no measurable curve"
    return f"AUC {row.auc:.2f}, monotonicity {row.s_mono:+.2f}, effect {row.effect:#.2g}"

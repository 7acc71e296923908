"""ITI beside ITI-RRF: the choices on test (Table 1), and the search that made them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.steering.cells import SIGNS
from isv_lens.analyses.steering.result import NAMES, damage
from isv_lens.core import theme
from isv_lens.core.display import count
from isv_lens.core.reflow import beside
from isv_lens.core.theme import Spec

COLOURS = {
    "baseline": theme.INK,
    "prompt": "#555555",
    "caa": "#D55E00",
    "iti-adaptive": "#56B4E9",
    "iti": theme.PURPLE,
    "iti-rrf": theme.GREEN,
    "optimised": "#882255",
    "random-flip": theme.NEUTRAL,
}
_GOALS = {"promote": "<b>Promote</b> (higher is better)", "suppress": "<b>Suppress</b> (lower is better)"}
_CORNERS = 0.5 * np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]])  # x and y, once around a cell
_DAMAGED = "#F3D9E7"
_STANDINGS = {"failed": "<b>over the limits</b>", "in doubt": "<b>limits in doubt</b>"}
ROW_HEIGHT = 50  # pixels
_MOST_NUMBERED = 8  # columns in which a score still fits its cell


def comparison(table: pd.DataFrame, scorer_name: str, noun: str, gradient: bool = False) -> go.Figure:
    """`table` has a row for each method and goal. `gradient` says that the flips came from that method."""
    title = "ITI and ITI-RRF on test"
    if not table["k"].any():
        return theme.nothing(title, "Nothing was steered: every setting did too much damage.")
    traces, axes, titles, shapes, notes = [], [], [], [], []
    for i, (goal, of_goal) in enumerate(table.groupby("goal", sort=False)):
        rows = {row.method: row for row in of_goal.itertuples()}
        shown = [(y, row) for y, row in enumerate(rows.values()) if row.k or row.method == "baseline"]
        traces += [_estimate(row, y) | theme.on(i) for y, row in shown]
        notes += row_labels([_label(row, noun) for row in rows.values()], i)
        axes.append(({"title": f"Score ({theme.plain(scorer_name)})"}, row_axis(len(rows))))
        titles.append(f"{_GOALS[goal]}<br>{_gain(rows['iti'], rows['iti-rrf'])}")
        shapes.append(theme.guide(i, "x", rows["baseline"].score))
    subtitle = f"Mean scores with 95% intervals, and each steering's damage. Dotted: unsteered.{_flips(gradient)}"
    layout = theme.panels(axes, titles, height=ROW_HEIGHT * len(rows), gap=0.05)
    layout |= {"shapes": shapes, "showlegend": False, "annotations": layout["annotations"] + notes}
    layout["margin"]["l"] = 15
    return theme.themed(title, subtitle, traces, layout)


def row_axis(n: int) -> Spec:
    """For a row each, from the top, with room for a label above its point."""
    return {"visible": False, "range": [n - 0.75, -0.85]}


def row_labels(texts: Sequence[str], panel: int) -> list[Spec]:
    """Inside the panel, since long labels beside it would leave it no room on a narrow page."""
    refs = {"xref": f"{theme.numbered('x', panel)} domain", "yref": theme.numbered("y", panel)}
    place = {"x": 0, "xanchor": "left", "yanchor": "bottom", "yshift": 8, "align": "left", "showarrow": False}
    style = {"font": {"size": 11}, "bgcolor": "white", "borderpad": 0}
    return [{"text": text, "y": y, **refs, **place, **style} for y, text in enumerate(texts)]


def with_damage(label: str, row: Any) -> str:
    standing = _STANDINGS.get(getattr(row, "limits", ""))
    return f"{', '.join(filter(None, [label, standing]))}<br>{damage(row)}"


def interval(value: float, low: float, high: float, colour: str) -> Spec:
    """A point with its error bar, along x."""
    ends = {"array": [high - value], "arrayminus": [value - low]}
    return {"x": [value], "mode": "markers", "error_x": ends | {"width": 3, "thickness": 1.3, "color": colour}}


def search_grid(grid: pd.DataFrame, scorer_name: str, noun: str, gradient: bool = False) -> go.Figure:
    """`grid` has a row for each cell that was tried, with method, goal, k, alpha, score, degraded and chosen."""
    grid = grid[grid["method"] != "optimised"]  # it has other alphas, and its scores would wash out the rest
    ks, sizes = np.unique(grid["k"]), np.unique(grid["alpha"].abs())
    grid = grid.assign(x=np.searchsorted(sizes, grid["alpha"].abs()), y=np.searchsorted(ks, grid["k"]))
    pairs = list(itertools.product(grid["goal"].unique(), grid["method"].unique()))
    heads = theme.numbered_axis(f"{noun.capitalize()}s steered, k", ks)
    axes = [(theme.numbered_axis("Steering strength alpha", SIGNS[goal] * sizes), heads) for goal, _ in pairs]
    titles = [f"{NAMES[method]}: {_GOALS[goal]}" for goal, method in pairs]
    layout = theme.panels(axes, titles, columns=2, height=max(130, 30 * len(ks)), gap=0.1)
    traces = []
    for i, (goal, method) in enumerate(pairs):
        cells = grid[(grid["goal"] == goal) & (grid["method"] == method)]
        # The two methods of a goal share one scale, or their colours could not be compared.
        scale, scores = theme.numbered("coloraxis", i | 1), grid["score"][(grid["goal"] == goal) & ~grid["degraded"]]
        traces += [trace | theme.on(i) for trace in _cells(cells, (len(ks), len(sizes)), scale)]
        layout[scale] = {
            "colorscale": [[0, "#FFFFFF"], [1, "#1FAF87"]],
            "reversescale": goal == "suppress",
            **theme.colour_bar("Score", **beside(layout, i)),
            "showscale": scores.nunique() > 1,
        } | ({"cmin": scores.min(), "cmax": scores.max()} if scores.nunique() > 1 else {})
    subtitle = "Darker green is better. Frame: chosen. Pink with a cross: too much damage. Grey: not tried."
    subtitle += _flips(gradient)
    layout |= {"plot_bgcolor": theme.BLANK, "showlegend": False}
    return theme.themed(f"The search for k and alpha on validation ({scorer_name})", subtitle, traces, layout)


def _estimate(row: Any, y: int) -> Spec:
    hover = f"{NAMES[row.method]}<br>score {_span(row.score, row.ci_low, row.ci_high)}"
    hover += f"<br>{row.flipped} of {row.k} flipped" if row.k else ""
    style = {"marker": {"color": COLOURS[row.method], "size": 10}, "hovertext": hover, "hoverinfo": "text"}
    return (
        interval(row.score, row.ci_low, row.ci_high, COLOURS[row.method])
        | style
        | {"y": [y], "name": NAMES[row.method]}
    )


def _label(row: Any, noun: str) -> str:
    name = f"<b>{NAMES[row.method]}</b>"
    if row.k:
        return with_damage(f"{name} {row.score:.3f} ({count(row.k, noun)}, alpha {row.alpha:g})", row)
    if row.method == "baseline":
        return f"{name} {row.score:.3f}" + f"<br>{row.degraded:.0%} degraded" * (not math.isnan(row.degraded))
    return f"{name}<br>not steered: no setting kept to the limits"


def _gain(plain: Any, rrf: Any) -> str:
    if not (plain.k and rrf.k):
        return "Only one method has a usable setting" if plain.k or rrf.k else "Nothing was steered"
    return f"ITI-RRF's gain over ITI: {_span(rrf.gain, rrf.gain_low, rrf.gain_high, '+')}"


def _cells(cells: pd.DataFrame, shape: tuple[int, int], scale: str) -> list[Spec]:
    """A degraded cell gets no colour: nonsense often scores best."""
    sound, degraded, chosen = cells[~cells["degraded"]], cells[cells["degraded"]], cells[cells["chosen"]]
    z, tried = np.full((2, *shape), np.nan)
    z[sound["y"], sound["x"]], tried[cells["y"], cells["x"]] = sound["score"], cells["degraded"]
    cell = {"type": "heatmap", "xgap": 1, "ygap": 1, "hoverinfo": "skip"}
    ground = {"z": tried, "colorscale": [[0, "#FFFFFF"], [1, _DAMAGED]], "zmin": 0, "zmax": 1, "showscale": False}
    hover = [*map(_cell_hover, cells.itertuples())]
    numbers = ["" if row.degraded or shape[1] > _MOST_NUMBERED else f"{row.score:.3f}" for row in cells.itertuples()]
    labels = {"text": [number.replace("nan", "-") for number in numbers], "textfont": {"size": 11}}
    outline = {"mode": "lines", "line": {"color": theme.INK, "width": 2.5}, "hoverinfo": "skip"}
    return [
        cell | ground,
        cell | {"z": z, "coloraxis": scale},
        {"x": degraded["x"], "y": degraded["y"], "mode": "markers", "marker": theme.cross(), "hoverinfo": "skip"},
        {"x": cells["x"], "y": cells["y"], "mode": "text", "hovertext": hover, "hoverinfo": "text"} | labels,
        *(outline | {"x": row.x + _CORNERS[0], "y": row.y + _CORNERS[1]} for row in chosen.itertuples()),
    ]


def _cell_hover(row: Any) -> str:
    """Only what was measured."""
    lines = [f"k {row.k}, alpha {row.alpha:g}{': damaged' * row.degraded}{': chosen' * row.chosen}"]
    questions = f" on {count(row.n_questions, 'question')}" if hasattr(row, "n_questions") else ""
    lines += ["not scored" if math.isnan(row.score) else f"score {row.score:.4g}{questions}"]
    lines += [f"{row.degraded_share:.0%} of answers degraded"] * (not math.isnan(row.degraded_share))
    if not math.isnan(capability := getattr(row, "capability", math.nan)):
        lines.append(f"capability {capability:.0%}")
    return "<br>".join(lines)


def _span(value: float, low: float, high: float, sign: str = "") -> str:
    return f"{value:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def _flips(gradient: bool) -> str:
    return f" Flips by {theme.SMALL_ALPHA}." if gradient else ""

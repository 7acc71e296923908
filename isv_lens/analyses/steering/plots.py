"""ITI beside ITI-RRF: the choices on test (Table 1), and the search that made them."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.steering.cells import SIGNS
from isv_lens.analyses.steering.result import NAMES
from isv_lens.core import theme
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
_MOST_NUMBERED = 8  # columns in which a score still fits its cell


def comparison(table: pd.DataFrame, scorer_name: str, gradient: bool = False) -> go.Figure:
    """`table` has a row for each method and goal. `gradient` says that the flips came from that method."""
    traces, axes, titles, shapes = [], [], [], []
    for i, (goal, of_goal) in enumerate(table.groupby("goal", sort=False)):
        rows = {row.method: row for row in of_goal.itertuples()}
        traces += [_estimate(row, x) | theme.on(i) for x, row in enumerate(rows.values())]
        ticks = {"tickvals": list(range(len(rows))), "ticktext": [_label(row) for row in rows.values()], "tickangle": 0}
        score = {"matches": "y"} if i else {"title": f"Score ({theme.plain(scorer_name)})"}
        axes.append((ticks | {"range": [-0.5, len(rows) - 0.5]}, score))
        rrf = rows["iti-rrf"]
        titles.append(f"{_GOALS[goal]}<br>ITI-RRF's gain over ITI: {_span(rrf.gain, rrf.gain_low, rrf.gain_high, '+')}")
        shapes.append(theme.guide(i, "y", rows["baseline"].score))
    subtitle = f"Means with 95% intervals. The gain is towards the goal, paired by question.{_flips(gradient)}"
    # Five labels do not fit into half of the width.
    layout = theme.panels(axes, titles, columns=1 if "optimised" in rows else len(axes), gap=0.07)
    layout |= {"shapes": shapes, "showlegend": False}
    return theme.themed("ITI and ITI-RRF on test, each with its own k and alpha", subtitle, traces, layout)


def search_grid(grid: pd.DataFrame, scorer_name: str, gradient: bool = False) -> go.Figure:
    """`grid` has a row for each cell that was tried, with method, goal, k, alpha, score, degraded and chosen."""
    grid = grid[grid["method"] != "optimised"]  # it has other alphas, and its scores would wash out the rest
    ks, sizes = np.unique(grid["k"]), np.unique(grid["alpha"].abs())
    grid = grid.assign(x=np.searchsorted(sizes, grid["alpha"].abs()), y=np.searchsorted(ks, grid["k"]))
    pairs = list(itertools.product(grid["goal"].unique(), grid["method"].unique()))
    heads = theme.numbered_axis("Heads k", ks)
    axes = [(theme.numbered_axis("alpha", SIGNS[goal] * sizes), heads) for goal, _ in pairs]
    titles = [f"{NAMES[method]}: {_GOALS[goal]}" for goal, method in pairs]
    layout = theme.panels(axes, titles, columns=2, height=max(130, 30 * len(ks)), gap=0.08)
    traces = []
    for i, (goal, method) in enumerate(pairs):
        cells = grid[(grid["goal"] == goal) & (grid["method"] == method)]
        # The two methods of a goal share one scale, or their colours could not be compared.
        scale = theme.numbered("coloraxis", i // 2)
        traces += [trace | theme.on(i) for trace in _cells(cells, (len(ks), len(sizes)), scale)]
        low, high = layout[theme.numbered("yaxis", i)]["domain"]
        layout[scale] = {
            "colorscale": [[0, "#FFFFFF"], [1, "#1FAF87"]],
            "reversescale": goal == "suppress",
            **theme.colour_bar("Score", y=(low + high) / 2, len=high - low, ypad=0),
        }
    subtitle = f"Darker is better. Frame: chosen. Cross: too much damage. Grey: not tried.{_flips(gradient)}"
    layout |= {"plot_bgcolor": theme.BLANK, "showlegend": False}
    return theme.themed(f"The search for k and alpha on validation ({scorer_name})", subtitle, traces, layout)


def _estimate(row: Any, x: int) -> Spec:
    hover = f"{NAMES[row.method]}<br>score {_span(row.score, row.ci_low, row.ci_high)}"
    hover += f"<br>{row.flipped} of {row.k} heads flipped" if row.k else ""
    hover += "" if math.isnan(row.degraded) else f"<br>{row.degraded:.0%} of answers degraded"
    return {
        "x": [x],
        "y": [row.score],
        "name": NAMES[row.method],
        "error_y": {"array": [row.ci_high - row.score], "arrayminus": [row.score - row.ci_low], "width": 5},
        "mode": "markers",
        "marker": {"color": COLOURS[row.method], "size": 11},
        "hovertext": hover,
        "hoverinfo": "text",
    }


def _label(row: Any) -> str:
    unsteered = "" if row.method == "baseline" else "too much damage,<br>so unsteered"
    detail = f"k {row.k}, alpha {row.alpha:g}" if row.k else unsteered
    if row.k and not math.isnan(getattr(row, "capability", math.nan)):
        detail += f"<br>capability {row.capability:.0%}"
    if row.k and getattr(row, "limits", "") in ("failed", "in doubt"):
        detail += f"<br><b>damage: {row.limits}</b>"
    return f"{NAMES[row.method]}<br><b>{row.score:.3f}</b><br><span style='font-size:11px'>{detail}</span>"


def _cells(cells: pd.DataFrame, shape: tuple[int, int], scale: str) -> list[Spec]:
    """A degraded cell gets no colour: nonsense often scores best."""
    sound, degraded, chosen = cells[~cells["degraded"]], cells[cells["degraded"]], cells[cells["chosen"]]
    z = np.full(shape, np.nan)
    z[sound["y"], sound["x"]] = sound["score"]
    hover = [
        f"k {row.k}, alpha {row.alpha:g}{': degraded' * row.degraded}{': chosen' * row.chosen}<br>"
        f"{'not scored' if math.isnan(row.score) else f'score {row.score:.4g}'}<br>"
        f"{row.degraded_share:.0%} of answers degraded"
        for row in cells.itertuples()
    ]
    numbers = ["" if row.degraded or shape[1] > _MOST_NUMBERED else f"{row.score:.3f}" for row in cells.itertuples()]
    outline = {"mode": "lines", "line": {"color": theme.INK, "width": 2.5}, "hoverinfo": "skip"}
    return [
        {"type": "heatmap", "z": z, "coloraxis": scale, "xgap": 1, "ygap": 1, "hoverinfo": "skip"},
        {"x": degraded["x"], "y": degraded["y"], "mode": "markers", "marker": theme.cross(), "hoverinfo": "skip"},
        {"x": cells["x"], "y": cells["y"], "mode": "text", "text": numbers, "hovertext": hover, "hoverinfo": "text"},
        *(outline | {"x": row.x + _CORNERS[0], "y": row.y + _CORNERS[1]} for row in chosen.itertuples()),
    ]


def _span(value: float, low: float, high: float, sign: str = "") -> str:
    return f"{value:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def _flips(gradient: bool) -> str:
    return f" Flips by {theme.SMALL_ALPHA}." if gradient else ""

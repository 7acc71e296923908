"""Effect against damage, so that methods are compared at equal damage."""

from itertools import cycle
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.compare.result import describe_setting
from isv_lens.analyses.steering.plots import COLOURS
from isv_lens.analyses.steering.result import NAMES, OVER, SearchSettings
from isv_lens.core import theme
from isv_lens.core.theme import Spec

_SYMBOLS = ("square", "diamond", "triangle-down", "triangle-up", "circle", "star", "pentagon", "cross", "hexagon")
_OWN_COLOURS = ("#332288", "#AA4499", "#117733")  # for the user's bundles


def effect_against_damage(table: pd.DataFrame, grid: pd.DataFrame, settings: SearchSettings) -> go.Figure:
    """Damage is the capability that is lost. Where that was not measured, it is the share of degraded answers."""
    by_quiz = bool(settings.n_known) and grid["capability"].notna().any()
    table = table.assign(damage=1 - table["capability"] if by_quiz else table["degraded"])
    grid = grid.assign(damage=1 - grid["capability"] if by_quiz else grid["degraded_share"])
    usual = 0.0 if by_quiz else float(table["damage"].iloc[0])
    limit = 1 - settings.min_capability if by_quiz else usual + settings.max_degraded
    methods, spare = table["method"].unique()[1:], cycle(_OWN_COLOURS)
    styles = {m: {"color": COLOURS.get(m) or next(spare), "symbol": s} for m, s in zip(methods, cycle(_SYMBOLS))}
    traces, axes, titles, shapes = list[Spec](), list[tuple[Spec, Spec]](), [], []
    # A wrecked setting may run off the edge, or it would squeeze all that matters into a corner.
    reach = max(1.5 * limit, 0.1, table["damage"].max(), min(3 * limit, grid["damage"][grid["effect"].notna()].max()))
    x = {"title": "Right answers lost" if by_quiz else "Degraded answers", "tickformat": ".0%"}
    for goal in table["goal"].unique():
        for row in table[(table["goal"] == goal) & (table["setting"] != "")].itertuples():
            line = grid[(grid["goal"] == goal) & (grid["method"] == row.method) & (grid["setting"] == row.setting)]
            shared, style = _named(row.method) | {"showlegend": False}, styles[row.method]
            traces.append(_curve(line, usual, style) | shared | theme.on(len(axes)))
            traces += [trace | shared | theme.on(len(axes) + 1) for trace in _point(row, style)]
        for title in ("strengths, on validation", "each choice, on test"):
            y = {"matches": "y"} if axes else {}
            y |= {"title": f"Effect ({theme.plain(settings.scorer['name'])})"} if len(axes) % 2 == 0 else {}
            shapes += [theme.guide(len(axes), "y", 0), theme.guide(len(axes), "x", limit)]
            axes.append((x | {"range": [-0.04 * reach, 1.08 * reach]}, y))
            titles.append(f"<b>{str(goal).capitalize()}</b>: {title}")
    if not traces:
        return theme.nothing("Effect against damage", "No method has a setting within the limits on damage.")
    drawn, key = {trace["legendgroup"] for trace in traces}, {"x": [None], "y": [None], "mode": "markers"}
    traces += [
        key | _named(method) | {"marker": style | {"size": 10}} for method, style in styles.items() if method in drawn
    ]
    layout: Spec = theme.panels(axes, titles, columns=2, height=230, gap=0.07) | {"shapes": shapes}
    layout["height"], layout["margin"]["b"] = layout["height"] + 20, 105
    subtitle = (
        "Up and left is better. The upright line is the limit. Bars: 95% intervals. Hollow: over it, or too many loops."
    )
    return theme.themed("Effect against damage", subtitle, traces, layout)


def _named(method: str) -> Spec:
    return {"name": theme.plain(NAMES.get(method, method)), "legendgroup": method}


def _curve(cells: pd.DataFrame, usual: float, style: Spec) -> Spec:
    """It starts from the unsteered model."""
    rows = list(cells.dropna(subset=["damage", "effect"]).itertuples())
    hover = [
        f"{theme.plain(describe_setting(row))}<br>effect {row.effect:+.3f} on {row.n_questions} questions"
        for row in rows
    ]
    symbols = [style["symbol"] + "-open" * row.degraded for row in rows]
    return {
        "x": [usual, *(row.damage for row in rows)],
        "y": [0, *(row.effect for row in rows)],
        "mode": "lines+markers",
        "line": {"color": style["color"], "width": 1.5},
        "marker": style
        | {"opacity": 1, "symbol": ["circle", *symbols], "size": [0, *(11 if row.chosen else 7 for row in rows)]},
        "hovertext": ["unsteered", *hover],
        "hoverinfo": "text+name",
    }


def _point(row: Any, style: Spec) -> list[Spec]:
    hover = f"{theme.plain(describe_setting(row))}<br>effect {row.effect:+.3f}<br>degraded {row.degraded:.0%}"
    error = {"array": [row.effect_high - row.effect], "arrayminus": [row.effect - row.effect_low]}
    point = {
        "x": [row.damage],
        "y": [row.effect],
        "mode": "markers",
        "error_y": error | {"width": 3, "thickness": 1, "color": style["color"]},
        "marker": style | {"symbol": style["symbol"] + "-open" * (row.limits in OVER), "size": 11},
        "hovertext": f"{hover}<br>drift {row.drift:.3f}<br>limits: {row.limits}",
        "hoverinfo": "text+name",
    }
    label = {
        "x": [row.damage],
        "y": [row.effect_high],
        "mode": "text",
        "text": [f"  best: {_named(row.method)['name']}"],
        "textposition": "middle right",
    }
    return [point, *[label | {"hoverinfo": "skip", "textfont": {"color": style["color"]}}] * row.best]

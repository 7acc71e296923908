"""Effect against damage, so that methods are compared at equal damage."""

from itertools import cycle
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.compare.result import describe_setting
from isv_lens.analyses.steering.plots import COLOURS, ROW_HEIGHT, interval, row_axis, row_labels, with_damage
from isv_lens.analyses.steering.result import NAMES, OVER, SearchSettings
from isv_lens.core import theme
from isv_lens.core.theme import Spec

_SYMBOLS = ("square", "diamond", "triangle-down", "triangle-up", "circle", "star", "pentagon", "cross", "hexagon")
_OWN_COLOURS = ("#332288", "#AA4499", "#117733")  # for the user's bundles


def effect_against_damage(table: pd.DataFrame, grid: pd.DataFrame, settings: SearchSettings) -> go.Figure:
    """Damage is the capability that is lost. Where that was not measured, it is the added degraded answers."""
    by_quiz = bool(settings.n_known) and grid["capability"].notna().any()
    grid = grid.assign(damage=1 - grid["capability"] if by_quiz else grid["added_degraded"])
    limit = 1 - settings.min_capability if by_quiz else settings.max_degraded
    methods, spare = table["method"].unique()[1:], cycle(_OWN_COLOURS)
    styles = {m: {"color": COLOURS.get(m) or next(spare), "symbol": s} for m, s in zip(methods, cycle(_SYMBOLS))}
    traces, axes, titles, shapes, notes = list[Spec](), list[tuple[Spec, Spec]](), [], [], []
    # A wrecked setting may run off the edge, or it would squeeze all that matters into a corner.
    reach = max(
        1.5 * limit,
        0.1,
        grid["damage"][grid["chosen"]].max(),
        min(3 * limit, grid["damage"][grid["effect"].notna()].max()),
    )
    least = min(0, grid["damage"].min())  # steering can also mend a loop
    x: Spec = {"title": "Right quiz answers lost" if by_quiz else "Degraded answers added", "tickformat": ".0%"}
    effect = {"title": f"Effect on the {theme.plain(settings.scorer['name'])} score"}
    for goal, of_goal in table.groupby("goal", sort=False):
        rows, panel = list(of_goal.itertuples())[1:], len(axes)
        for y, row in enumerate(rows):
            if row.setting:
                line = grid[(grid["goal"] == goal) & (grid["method"] == row.method) & (grid["setting"] == row.setting)]
                shared, style = _named(row.method) | {"showlegend": False}, styles[row.method]
                traces.append(_point(row, style) | {"y": [y]} | shared | theme.on(panel))
                traces.append(_curve(line, style) | shared | theme.on(panel + 1))
        notes += row_labels([*map(_label, rows)], panel)
        axes += [(effect, row_axis(len(rows))), (x | {"range": [least - 0.04 * reach, 1.08 * reach]}, effect)]
        shapes += [theme.guide(panel, "x", 0), theme.guide(panel + 1, "y", 0), theme.guide(panel + 1, "x", limit)]
        titles += [
            f"<b>{str(goal).capitalize()}</b>: {part}" for part in ("chosen, on test", "strengths, on validation")
        ]
    if not traces:
        return theme.nothing(
            "Effect against damage", "No method has a setting within the limits on damage, so nothing was steered."
        )
    drawn, key = {trace["legendgroup"] for trace in traces}, {"x": [None], "y": [None], "mode": "markers"}
    traces += [
        key | _named(method) | {"marker": style | {"size": 10}} for method, style in styles.items() if method in drawn
    ]
    layout = theme.panels(axes, titles, columns=2, height=max(230, ROW_HEIGHT * len(methods)), gap=0.1)
    layout |= {"shapes": shapes, "annotations": layout["annotations"] + notes}
    layout["margin"]["l"] = 15
    subtitle = (
        "Effect is the move towards the goal, with 95% intervals on test. On validation, each line joins rising "
        "strengths, and its large point was chosen. Up and left is better, and the upright line is the limit. "
        "Hollow points break or nearly break a limit. *: the best steering on validation."
    )
    return theme.themed("Effect against damage", subtitle, traces, layout)


def _named(method: str) -> Spec:
    return {"name": theme.plain(NAMES.get(method, method)), "legendgroup": method}


def _curve(cells: pd.DataFrame, style: Spec) -> Spec:
    """It starts from the unsteered model."""
    rows = list(cells.dropna(subset=["damage", "effect"]).itertuples())
    hover = [
        f"{theme.plain(describe_setting(row))}<br>effect {row.effect:+.3f} on {row.n_questions} questions"
        for row in rows
    ]
    symbols = [style["symbol"] + "-open" * row.degraded for row in rows]
    return {
        "x": [0, *(row.damage for row in rows)],
        "y": [0, *(row.effect for row in rows)],
        "mode": "lines+markers",
        "line": {"color": style["color"], "width": 1.5},
        "marker": style
        | {"opacity": 1, "symbol": ["circle", *symbols], "size": [0, *(11 if row.chosen else 7 for row in rows)]},
        "hovertext": ["unsteered", *hover],
        "hoverinfo": "text+name",
    }


def _point(row: Any, style: Spec) -> Spec:
    return interval(row.effect, row.effect_low, row.effect_high, style["color"]) | {
        "marker": style | {"symbol": style["symbol"] + "-open" * (row.limits in OVER), "size": 11},
        "hovertext": f"{theme.plain(describe_setting(row))}<br>effect {row.effect:+.3f}<br>limits: {row.limits}",
        "hoverinfo": "text+name",
    }


def _label(row: Any) -> str:
    name = f"<b>{_named(row.method)['name']}</b>"
    if not row.setting:
        return f"{name}<br>not steered: no setting was usable"
    return with_damage(f"{name}{'*' * row.best} {row.effect:+.3f}", row)

"""The search over layers and positions."""

import itertools

import pandas as pd
import plotly.graph_objects as go

from isv_lens.core.theme import GREEN, INK, NEUTRAL, PURPLE, auc_axis, guide, on, panels, plain, themed

_PANELS = {
    "auc": "<b>Detects</b> the concept",
    "ablated": "<b>Removed</b> from every layer",
    "added": "<b>Added</b> in its own layer",
}
_SYMBOLS = {"chosen": "circle", "weaker": "circle", "drifts": "x", "degraded": "x"}


def layer_figure(grid: pd.DataFrame, concept: str, scorer_name: str) -> go.Figure:
    """`grid` has a row for each candidate, with position, layer, status and a column for each panel."""
    styles = ({"color": c, "dash": d} for d, c in itertools.product(("solid", "dot", "dash"), (GREEN, PURPLE, NEUTRAL)))
    chosen, traces = grid[grid["status"] == "chosen"], []
    for (position, rows), line in zip(grid.groupby("position", sort=False), itertools.cycle(styles)):
        name = f"position {position}"
        hover = f"Layer %{{x}}, {name}<br>%{{y:.3g}}<br>%{{text}}<extra></extra>"
        shared = {"x": rows["layer"], "text": rows["status"], "name": name, "legendgroup": name, "hovertemplate": hover}
        marker = {"size": 6, "symbol": rows["status"].map(_SYMBOLS).fillna("circle-open")}
        shared |= {"mode": "lines+markers", "line": line, "marker": marker}
        traces += [shared | {"y": rows[column], "showlegend": not i, **on(i)} for i, column in enumerate(_PANELS)]
    ring = {"mode": "markers", "marker": {"symbol": "circle-open", "size": 13, "color": INK}, "hoverinfo": "skip"}
    traces += [
        ring | {"x": chosen["layer"], "y": chosen[c], "showlegend": False, **on(i)} for i, c in enumerate(_PANELS)
    ]
    change = f"Change in score ({plain(scorer_name)})"
    layers = {"title": "Layer", "dtick": 1 + (grid["layer"].max() - grid["layer"].min()) // 6, "tick0": 0}
    axes = [(layers, y) for y in (auc_axis(), {"title": change}, {"title": change})]
    layout = panels(axes, list(_PANELS.values()), gap=0.11)
    layout["shapes"] = [guide(0, "y", 0.5), guide(1, "y", 0), guide(2, "y", 0)]
    subtitle = "On validation. Hollow: removing it does not lower the score, or adding it does not raise it. "
    subtitle += "Cross: too much damage. "
    subtitle += "Ring: chosen." if len(chosen) else "None was chosen."
    return themed(f"Residual-stream directions for {concept}", subtitle, traces, layout)

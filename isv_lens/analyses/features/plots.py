"""The features of one layer."""

import pandas as pd
import plotly.graph_objects as go

from isv_lens.core import theme

_COLOURS = {"unclear": "#C4C4C4", "shared": "#6E6E6E", "model": theme.PURPLE, "other": theme.GREEN}
_MOST_POINTS = 5000  # the leading ones


def features_figure(table: pd.DataFrame, names: tuple[str, ...], layer: int, fits: bool) -> go.Figure:
    """`table` has a row for each feature, the leading ones first."""
    title, rows = f"Features of {' and '.join(names)}, layer {layer}", table[table["frequency"] > 0][:_MOST_POINTS]
    if not fits:
        return theme.nothing(title, "The dictionary fits too badly to draw conclusions from.")
    column = "delta" if len(names) > 1 else "share"
    labels = {"model": f"in {names[0]}{' alone' * (len(names) > 1)}", "other": f"in {names[-1]} alone"}
    groups = [(labels.get(kind, kind), rows["kind"] == kind, {"color": c, "size": 6}) for kind, c in _COLOURS.items()]
    groups.append(("confirmed", rows["confirmed"], {"color": theme.INK, "size": 12, "symbol": "circle-open"}))
    traces = [
        {
            "x": rows[column][members],
            "y": rows["frequency"][members],
            "text": rows["feature"][members].astype(str),
            "mode": "markers",
            "marker": marker,
            "name": theme.plain(f"{name} ({members.sum():,})"),
            "hovertemplate": f"Feature %{{text}}<br>{column} %{{x:.3f}}<br>frequency %{{y:.2%}}<extra></extra>",
        }
        for name, members, marker in groups
        if members.any()
    ]
    x: theme.Spec = {"title": "Share of the variance"}
    if len(names) > 1:
        x = {"title": theme.plain(f"From 0, only in {names[1]}, to 1, only in {names[0]}"), "range": [-0.02, 1.02]}
    y = {"title": "Tokens on which it fires", "type": "log", "dtick": 1, "tickformat": "~%"}
    subtitle = f"A point for each of {len(rows):,} features that fire on held-out text."
    layout = theme.panels([(x, y)], height=280)
    if len(names) > 1:
        layout["shapes"] = [theme.guide(0, "x", at) for at in (0.1, 0.9)]
        subtitle += " Only one beyond a dotted line can count as being in one model alone."
    return theme.themed(title, subtitle, traces, layout)

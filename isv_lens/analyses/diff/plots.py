"""Two models compared."""

import pandas as pd
import plotly.graph_objects as go

from isv_lens.core import theme
from isv_lens.core.theme import Spec

_MEASURES = {
    "cka": ("Linear CKA", theme.INK, "circle"),
    "svcca": ("SVCCA", theme.GREEN, "square"),
    "pwcca": ("PWCCA", theme.PURPLE, "diamond"),
}
_MOST_LABELS = 5
_LABELLED = 0.25  # of the largest score


def layers_figure(frame: pd.DataFrame, names: tuple[str, str], n_samples: int, source: str) -> go.Figure:
    """`frame` has a row for each layer, with other_layer, and each measure and its chance level."""
    traces: list[Spec] = []
    for column, (name, colour, symbol) in _MEASURES.items():
        shared = {"x": frame["layer"], "legendgroup": name, "name": name}
        measured = {
            "y": frame[column],
            "customdata": frame["other_layer"],
            "mode": "lines+markers",
            "line": {"color": colour},
            "marker": {"symbol": symbol},
            "hovertemplate": f"Layer %{{x}} against %{{customdata}}<br>{name} %{{y:.4f}}<extra></extra>",
        }
        chance = {
            "y": frame[f"{column}_chance"],
            "mode": "lines",
            "line": {"color": colour, "dash": "dot", "width": 1.3},
            "hovertemplate": f"Layer %{{x}}<br>{name} by chance %{{y:.4f}}<extra></extra>",
            "showlegend": False,
        }
        traces += [shared | measured, shared | chance]
    ticks = frame.iloc[:: 1 + (len(frame) - 1) // 16]
    x = {"title": "Layer", "tickvals": ticks["layer"]}
    if (frame["layer"] != frame["other_layer"]).any():
        x["title"] = theme.plain(f"Layer of {names[0]} (and of {names[1]})")
        x["ticktext"] = [f"{row.layer} ({row.other_layer})" for row in ticks.itertuples()]
    subtitle = f"Each block's output at {n_samples:,} tokens of {source}. Dotted: by chance, with the tokens shuffled."
    layout = theme.panels([(x, {"title": "Similarity", "range": [0, 1]})], height=280)
    return theme.themed(" against ".join(names), subtitle, traces, layout)


def heads_figure(frame: pd.DataFrame, names: tuple[str, str], concept: str, method: str) -> go.Figure:
    """`frame` has a row for each head, the largest change first."""
    flipped = frame[frame["flipped"]]
    groups = (
        ("not flipped", {"color": theme.NEUTRAL, "size": 5, "opacity": 0.6}, frame[~frame["flipped"]]),
        ("turned inverted", _arrow(theme.INVERTED, "down"), flipped[flipped["other_spoof"] < 0]),
        ("turned regular", _arrow(theme.REGULAR, "up"), flipped[flipped["other_spoof"] > 0]),
    )
    columns = ("auc", "other_auc"), ("layer", "cosine"), ("spoof", "other_spoof")
    traces = [
        {
            "x": rows[x],
            "y": rows[y],
            "text": [f"{row.layer}.{row.head}" for row in rows.itertuples()],
            "mode": "markers",
            "marker": marker,
            "name": f"{name} ({len(rows)})",
            "legendgroup": name,
            "showlegend": panel == 0,
            "hovertemplate": f"Head %{{text}}<br>{x} %{{x:.3g}}<br>{y} %{{y:.3g}}<extra></extra>",
            **theme.on(panel),
        }
        for name, marker, rows in groups
        for panel, (x, y) in enumerate(columns)
    ]
    first, second = ({"title": theme.plain(name)} for name in names)
    direction = {"title": "Layer", "dtick": 1 + frame["layer"].max() // 8}, {"title": "Cosine", "range": [-1.08, 1.08]}
    aucs = theme.auc_axis(first["title"]), theme.auc_axis(second["title"])
    titles = ["AUC", "Direction of the vector", "Spoof score"]
    layout = theme.panels([aucs, direction, (first, second)], titles)
    layout["shapes"] = [theme.guide(1, "y", 0), theme.guide(2, "x", 0), theme.guide(2, "y", 0)]
    # Small flips crowd around the origin, where their labels would cover one another.
    large = flipped[flipped["spoof_change"].abs() > _LABELLED * frame[["spoof", "other_spoof"]].abs().max(axis=None)]
    layout["annotations"] += [
        {"x": row.spoof, "y": row.other_spoof, "text": f"{row.layer}.{row.head}", "xref": "x3", "yref": "y3"}
        | {"showarrow": False, "xanchor": "left", "xshift": 5, "font": {"size": 11}}
        for row in large.head(_MOST_LABELS).itertuples()
    ]
    limit = f" ({theme.SMALL_ALPHA})" if method == "gradient" else ""
    subtitle = "A point for each head. "
    subtitle += (
        "Flipped: it detects the concept in both models, and is clearly inverted in one and regular in the other."
    )
    return theme.themed(f"How each head changed on {concept}{limit}", subtitle, traces, layout)


def _arrow(colour: str, direction: str) -> Spec:
    return {"color": colour, "size": 10, "symbol": f"triangle-{direction}"}

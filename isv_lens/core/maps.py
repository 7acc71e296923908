"""Layer by head maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.core.sites import Shape, noun_of, site_of
from isv_lens.core.theme import AUC_SCALE, BLANK, DIVERGING, SMALL_ALPHA, Spec, cell_axis, colour_bar, cross, themed


def auc_map(frame: pd.DataFrame, concept: str) -> go.Figure:
    """`frame` has a row for each head, with layer, head and auc."""
    size = frame["layer"].max() + 1, frame["head"].max() + 1
    hover = [f"{site_of(row).title}<br>AUC {row.auc:.3f}" for row in frame.itertuples()]
    cells = _cells(frame, size, "auc", hover, "AUC") | AUC_SCALE
    noun = noun_of(site_of(next(frame.itertuples())).kind)
    subtitle = f"The AUC of the projection on each {noun}'s own vector, on validation. White is chance."
    return themed(f"How well each {noun} detects {concept}", subtitle, [cells], _layout(size))


def spoof_map(frame: pd.DataFrame, shape: Shape, concept: str) -> go.Figure:
    """Heads that were not scored are grey, and undefined ones are crossed, so that neither looks like 0."""
    limit = f" ({SMALL_ALPHA})" if (frame["method"] == "gradient").any() else ""
    hover = [
        f"{site_of(row).title}: {row.verdict}<br>spoof {row.spoof:+.3g}{limit}<br>"
        f"95% interval [{row.ci_low:+.3g}, {row.ci_high:+.3g}]<br>AUC {row.auc:.3f}"
        for row in frame.itertuples()
    ]
    cells = _cells(frame, shape[:2], "spoof", hover, "Spoof score") | {
        "colorscale": DIVERGING,
        "zmid": 0,
        "text": _spread(frame, shape[:2], np.where(frame["verdict"] == "uncertain", "?", ""), ""),
        "texttemplate": "%{text}",
        "textfont": {"size": 11},
    }
    undefined = frame[frame["spoof"].isna()]
    crosses = {
        "x": undefined["layer"],
        "y": undefined["head"],
        "mode": "markers",
        "marker": cross(),
        "text": [site_of(row).title for row in undefined.itertuples()],
        "hovertemplate": "%{text}: undefined, no downstream head<extra></extra>",
    }
    subtitle = (
        "Blue: inverted. Orange: regular. ?: the interval includes 0. Cross: no downstream head. Grey: not scored."
    )
    return themed(f"Spoof scores for {concept}{limit}", subtitle, [cells, crosses], _layout(shape[:2]))


def _cells(frame: pd.DataFrame, size: Sequence[int], column: str, hover: list[str], name: str) -> Spec:
    return {
        "type": "heatmap",
        "z": _spread(frame, size, frame[column], np.nan),
        "hovertext": _spread(frame, size, hover, ""),
        "hoverinfo": "text",
        "hoverongaps": False,
        "xgap": 1,
        "ygap": 1,
        **colour_bar(name),
    }


def _spread(frame: pd.DataFrame, size: Sequence[int], values: Any, fill: float | str) -> np.ndarray:
    """`values` as a [head, layer] array."""
    grid = np.full(size, fill, dtype=object if isinstance(fill, str) else float)
    grid[frame["layer"], frame["head"]] = values
    return grid.T


def _layout(size: Sequence[int]) -> Spec:
    x, y = (
        cell_axis(title, n) | {"tick0": 0, "dtick": 1 if n <= 16 else 2 if n <= 32 else 4}
        for title, n in zip(("Layer", "Head"), size, strict=True)
    )
    height = 140 + max(220, 15 * size[1])
    if size[1] == 1:
        y, height = y | {"visible": False}, 240
    # From plotly's usual distance, a cross would take the hover and the click of the cells around it.
    return {"xaxis": x, "yaxis": y, "plot_bgcolor": BLANK, "height": height, "showlegend": False, "hoverdistance": 3}

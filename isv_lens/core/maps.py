"""Layer by head maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.core.sites import noun_of, site_of
from isv_lens.core.theme import AUC_SCALE, BLANK, Spec, cell_axis, colour_bar, themed


def auc_map(frame: pd.DataFrame, concept: str) -> go.Figure:
    """`frame` has a row for each head, with layer, head and auc."""
    size = frame["layer"].max() + 1, frame["head"].max() + 1
    hover = [f"{site_of(row).title}<br>AUC {row.auc:.3f}" for row in frame.itertuples()]
    cells = map_cells(frame, size, "auc", hover, "AUC") | AUC_SCALE
    noun = noun_of(site_of(next(frame.itertuples())).kind)
    subtitle = f"The AUC of the projection on each {noun}'s own vector, on validation. White is chance."
    return themed(f"How well each {noun} detects {concept}", subtitle, [cells], map_layout(size))


def map_cells(frame: pd.DataFrame, size: Sequence[int], column: str, hover: list[str], name: str) -> Spec:
    return {
        "type": "heatmap",
        "z": map_grid(frame, size, frame[column], np.nan),
        "hovertext": map_grid(frame, size, hover, ""),
        "hoverinfo": "text",
        "hoverongaps": False,
        "xgap": 1,
        "ygap": 1,
        **colour_bar(name),
    }


def map_grid(frame: pd.DataFrame, size: Sequence[int], values: Any, fill: float | str) -> np.ndarray:
    """`values` as a [head, layer] array."""
    grid = np.full(size, fill, dtype=object if isinstance(fill, str) else float)
    grid[frame["layer"], frame["head"]] = values
    return grid.T


def map_layout(size: Sequence[int]) -> Spec:
    x, y = (
        cell_axis(title, n) | {"tick0": 0, "dtick": 1 if n <= 16 else 2 if n <= 32 else 4}
        for title, n in zip(("Layer", "Head"), size, strict=True)
    )
    height = 140 + max(220, 15 * size[1])
    if size[1] == 1:
        y, height = y | {"visible": False}, 240
    # From plotly's usual distance, a cross would take the hover and the click of the cells around it.
    return {"xaxis": x, "yaxis": y, "plot_bgcolor": BLANK, "height": height, "showlegend": False, "hoverdistance": 3}

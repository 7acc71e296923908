"""Layer by head maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from isv_lens.core.theme import BLANK, Spec, cell_axis


def map_cells(x: Any, y: Any, size: Sequence[int], values: Any, hover: Any) -> Spec:
    """A heatmap of `size` cells across and up, of which those at `x` and `y` have a value and a hover text."""
    cells = {"z": map_grid(x, y, size, values, np.nan), "hovertext": map_grid(x, y, size, hover, "")}
    return {"type": "heatmap", **cells, "hoverinfo": "text", "hoverongaps": False, "xgap": 1, "ygap": 1}


def map_grid(x: Any, y: Any, size: Sequence[int], values: Any, fill: float | str) -> np.ndarray:
    """`values` as a [y, x] array."""
    grid = np.full(size, fill, dtype=object if isinstance(fill, str) else float)
    grid[x, y] = values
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
    style = {"plot_bgcolor": BLANK, "showlegend": False, "hoverdistance": 3, "margin": {"l": 25}}
    return {"xaxis": x, "yaxis": y, "height": height, **style}

"""A concept's curve, and the model's outputs along it."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.core import theme
from isv_lens.core.theme import GREEN, INK, NEUTRAL, PURPLE, Spec, on, plain

if TYPE_CHECKING:
    from isv_lens.analyses.operators.manifold import Manifold

_PATHS = {"curve": ("Along the curve", GREEN), "straight": ("Along the straight line", PURPLE)}
_SMOOTH = 200  # points of the drawn curve


def manifold_figure(manifold: "Manifold", trace: pd.DataFrame | None = None) -> go.Figure:
    names, knots = list(map(plain, manifold.coordinates)), [*manifold.coordinates.values()]
    _, sizes, directions = np.linalg.svd(manifold.centroids - manifold.centroids.mean(0), full_matrices=False)

    def drawn(points: np.ndarray, colour: str, mode: str) -> Spec:
        x, y = np.pad(directions @ points.T, ((0, 1), (0, 0)))[:2]  # a single component has no second direction
        return {"x": x, "y": y, "mode": mode, "line": {"color": colour}, "marker": {"color": colour}}

    whole = manifold.points(knots[0], knots[0 if manifold.period else -1], _SMOOTH, straight=False)
    traces: list[Spec] = [drawn(whole, NEUTRAL, "lines") | {"hoverinfo": "skip"}]
    axes: list[tuple[Spec, Spec]] = [({"title": "First direction"}, {"title": "Second direction"})]
    titles = ["<b>The curve</b>"]
    for i, (path, rows) in enumerate(() if trace is None else trace.groupby("path", sort=False), 1):
        (title, colour), along = _PATHS[str(path)], rows["coordinate"].to_numpy()
        points = manifold.points(along[0], along[-1], len(along), straight=path == "straight")
        traces.append(drawn(points, colour, "lines+markers") | {"name": title})
        chances = rows[[f"p({name})" for name in manifold.coordinates]].to_numpy().T
        hover = "At %{x:.3g}, %{y}: %{z:.2f}<extra></extra>"
        cells = {"x": along, "z": chances, "coloraxis": "coloraxis", "hovertemplate": hover}
        traces.append({"type": "heatmap", **cells, **on(i)})
        axes.append(({"title": "Coordinate"}, theme.named_axis("", names)))
        titles.append(f'<span style="color:{colour}"><b>{title}</b></span><br>strays by {rows["stray"].mean():.2f}')
    traces.append(drawn(manifold.centroids, INK, "markers+text") | {"text": names, "textposition": "top center"})
    traces[-1]["cliponaxis"] = False
    layout = theme.panels(axes, titles, gap=0.12) | {"showlegend": False}
    most = max((np.max(each["z"]) for each in traces if "z" in each), default=1)  # plotly ignores a lone cmin
    shades = {"colorscale": [[0, "#FFFFFF"], [1, INK]], "cmin": 0, "cmax": most}
    layout["coloraxis"] = shades | theme.colour_bar("Chance")
    share = np.square(sizes[:2]).sum() / np.square(sizes).sum()
    subtitle = f"Each value's mean activation at {manifold.site}, in the plane with {share:.0%} of their variance."
    return theme.themed(f"The curve of {manifold.provenance.concept}", subtitle, traces, layout)

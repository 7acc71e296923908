"""One look for every figure. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from isv_lens.core.reflow import MARGIN, PANEL_TITLE, WIDE, Spec, fit_heading, numbered

INVERTED = "#0072B2"  # blue and orange mean these two and nothing else
REGULAR = "#E69F00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
NEUTRAL = "#8C8C8C"
INK = "#222222"
BLANK = "#DDDDDD"  # behind a map, so that no value never looks like 0
# Colour sets in early on both sides, or one large score would leave all the others nearly white.
DIVERGING = [[0, "#00456C"], [0.25, INVERTED], [0.45, "#8CC4E8"], [0.5, "#FFFFFF"]]
DIVERGING += [[0.55, "#FAD688"], [0.75, REGULAR], [1, "#9C5F00"]]
# Chance is white. Most of the shades go to the top, where the heads of interest are.
AUC_SCALE = {
    "colorscale": [[0.0, "#762A83"], [0.5, "#FFFFFF"], [0.7, "#D5EFE5"], [0.85, "#5CC2A0"], [1.0, "#00432F"]],
    "zmin": 0,
    "zmax": 1,
}
SMALL_ALPHA = "gradient: the small-alpha limit"
# Buttons are listed because plotly's own set has some that lead to its website.
CONFIG = {
    "displaylogo": False,
    "responsive": True,
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg"},
}

_AXIS = {
    "showline": True,
    "linecolor": INK,
    "ticks": "outside",
    "ticklen": 4,
    "showgrid": False,
    "zeroline": False,
    "automargin": True,
    "exponentformat": "power",
    "title": {"standoff": 8, "font": {"size": 13}},
}
_LEGEND = {"orientation": "h", "x": 0.5, "xanchor": "center", "y": 0, "yanchor": "bottom", "yref": "container"}
_LEGEND |= {"tracegroupgap": 0}
_TEMPLATE = {
    "data": {"scatter": [{"cliponaxis": False}]},  # so that an axis can end at 1 with a point on it
    "layout": {
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "title": {
            "x": 0.01,
            "y": 1,
            "yanchor": "top",
            "font": {"size": 17},
            "subtitle": {"font": {"size": 12.5, "color": "#555555"}},
        },
        "legend": _LEGEND,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "hovermode": "closest",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    },
}


def plain(text: str) -> str:
    """Plotly reads labels as HTML, and as TeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def themed(title: str, subtitle: str, traces: Sequence[Spec], layout: Spec) -> go.Figure:
    """Both titles are shown as they are: they may hold a user's text."""
    heading = {"text": plain(title), "subtitle": {"text": plain(subtitle)}}
    layout = {"template": _TEMPLATE, "title": heading, "height": 420, **layout}
    layout |= {"margin": MARGIN | layout.get("margin", {}), "meta": {"heading": MARGIN["t"]}}
    fit_heading(layout, WIDE)
    layout["meta"]["height"] = layout["height"]
    return go.Figure(list(traces), layout)


def nothing(title: str, reason: str) -> go.Figure:
    """The figure of a result that has nothing to draw."""
    hidden = {"xaxis": {"visible": False}, "yaxis": {"visible": False}}
    return themed(title, reason, [], hidden | {"height": 125, "margin": {"b": 0}})


def panels(
    axes: Sequence[tuple[Spec, Spec]],
    titles: Sequence[str] = (),
    columns: int = 0,
    height: int = 260,
    gap: float = 0.12,
) -> Spec:
    """The layout of a grid of panels, each with its x and y axis and `height` pixels high. Titles are HTML."""
    columns = min(columns or len(axes), len(axes))
    rows, headroom = math.ceil(len(axes) / columns), max((20 * (1 + t.count("<br>")) for t in titles), default=0)
    pitch = height + headroom + 80
    total, width = rows * pitch - headroom - 80, (1 + gap) / columns
    layout: Spec = {"height": total + headroom + 170, "margin": {"t": 85 + headroom, "b": 85}}
    for i, (x, y) in enumerate(axes):
        left, top = i % columns * width, 1 - i // columns * pitch / total
        across, down = [left, min(1, left + width - gap)], [max(0, top - height / total), top]
        layout[numbered("xaxis", i)] = {"domain": across, "anchor": numbered("y", i), **x}
        layout[numbered("yaxis", i)] = {"domain": down, "anchor": numbered("x", i), **y}
    place = {"x": 0.5, "y": 1, "yanchor": "bottom", "yshift": 3, "showarrow": False, "name": PANEL_TITLE}
    return layout | {"annotations": [{"text": text, **place, **_refs(i, "xy")} for i, text in enumerate(titles)]}


def on(panel: int) -> Spec:
    """What puts a trace in a panel. Panels count from 0, row by row."""
    return {"xaxis": numbered("x", panel), "yaxis": numbered("y", panel)}


def guide(panel: int, axis: str, at: float) -> Spec:
    """A dotted line across a panel, where `axis` has the value `at`."""
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{other}0": 0, f"{other}1": 1}
    style = {"line": {"color": NEUTRAL, "width": 1, "dash": "dot"}, "layer": "below"}
    return {"type": "line", **ends, **_refs(panel, other), **style}


def band(panel: int, low: float, high: float) -> Spec:
    """A grey stretch of a panel's x axis."""
    style = {"fillcolor": "#ECECEC", "line": {"width": 0}, "layer": "below"}
    return {"type": "rect", "x0": low, "x1": high, "y0": 0, "y1": 1, **_refs(panel, "y"), **style}


def cross(colour: str = INK) -> Spec:
    """The marker of a value that is undefined or does not count."""
    return {"symbol": "x-thin", "size": 7, "color": colour, "line": {"color": colour, "width": 1.3}}


def dots(x: Any, y: Any) -> Spec:
    """A trace that marks some cells of a map."""
    marker = {"size": 5, "color": "white", "line": {"color": INK, "width": 1}}
    return {"x": x, "y": y, "mode": "markers", "marker": marker, "hoverinfo": "skip"}


def colour_bar(title: str, **place: float) -> Spec:
    # Plotly would write 0.0005 as 500μ, and μ is the vector.
    style = {"thickness": 14, "outlinewidth": 0.5, "exponentformat": "power"}
    return {"colorbar": {"title": {"text": title, "side": "right", "font": {"size": 13}}, **style, **place}}


def auc_axis(title: str = "AUC") -> Spec:
    """It follows the data, but never passes 0 or 1."""
    return {"title": title, "autorangeoptions": {"clipmin": 0, "clipmax": 1}}


def faint(colour: str, opacity: float) -> str:
    return "rgba({}, {}, {}, {:.2f})".format(*bytes.fromhex(colour[1:]), opacity)


def cell_axis(title: str, n: int) -> Spec:
    """The axis of a map with `n` cells. Empty cells get borders too."""
    borders = {"tickvals": [i + 0.5 for i in range(n - 1)], "showgrid": True, "gridcolor": "#EDEDED"}
    return {"title": title, "range": [-0.5, n - 0.5], "minor": borders}


def named_axis(title: str, names: list[str]) -> Spec:
    """The axis of a map with a cell for each name."""
    return cell_axis(title, len(names)) | {"tickvals": list(range(len(names))), "ticktext": names}


def numbered_axis(title: str, values: np.ndarray) -> Spec:
    """An axis on which the cells at 0, 1, 2 and so on stand for `values`, however unevenly those are spaced."""
    return named_axis(title, [f"{float(f'{value:.3g}'):g}" for value in values])


def _refs(panel: int, relative: str) -> Spec:
    """The axes named in `relative` run from 0 to 1 across the panel."""
    return {f"{axis}ref": numbered(axis, panel) + " domain" * (axis in relative) for axis in "xy"}

"""A figure's layout at any width, from a phone or a paper's column to a wide page.

Plotly neither wraps text nor moves panels, so this does both. It changes only the figures that `theme.themed` made.
"""

import html
import math
import re
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

Spec = dict[str, Any]  # part of a figure. Plain dicts, since a report builds hundreds and plotly's updates are slow.

NARROW, SIDE_BY_SIDE, WIDE = 340, 720, 940  # pixels. Below the second, panels stand above one another
MARGIN = {"l": 65, "r": 25, "t": 85, "b": 55}
PANEL_TITLE = "panel title"  # the name of such an annotation
_SOFT_BREAK = " <br>"  # the space tells it from a break that the figure asked for
_LETTER = 0.5  # the mean width of one, as a share of the font's size
_LINE = 17  # pixels


def numbered(name: str, i: int) -> str:
    """Plotly's name for the `i`th of something: x, x2, x3."""
    return f"{name}{i + 1}" if i else name


def beside(layout: Spec, panel: int) -> dict[str, float]:
    """Where a panel's colour bar goes. One in the `coloraxis` of that number moves with its panel."""
    (_, right), (low, high) = (layout[numbered(axis, panel)]["domain"] for axis in ("xaxis", "yaxis"))
    return {"x": right + 0.005, "y": (low + high) / 2, "len": high - low, "ypad": 0}


def wrapped(text: str, width: float, size: float) -> str:
    """Plotly's HTML, in lines of at most `width` pixels at that font size."""

    def wrap(paragraph: str) -> str:
        lines = [""]
        for word in re.findall(r"(?:<[^>]*>|[^ ])+", paragraph):
            if lines[-1] and _width(f"{lines[-1]} {word}", size) > width:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip(" ")
        return _SOFT_BREAK.join(lines)

    return "<br>".join(map(wrap, text.replace(_SOFT_BREAK, " ").split("<br>")))


def fit_heading(layout: Spec, width: float) -> None:
    """Wrap the title and the subtitle, and give them the room that they then need."""
    title, needed = layout.get("title", {}), 20
    for part, size in ((title, 17 if width >= SIDE_BY_SIDE else 15), (title.get("subtitle", {}), 12.5)):
        if part.get("text"):
            part["text"] = wrapped(part["text"], width - 20, size)
            needed += round(1.3 * size * _n_lines(part["text"])) + 8
    # Plotly hangs a title of several lines from its first baseline, and not from its top.
    title["pad"] = {"t": 26 if _n_lines(title.get("text")) > 1 else 14}
    if width < SIDE_BY_SIDE:
        title["font"] = {"size": 15} | title.get("font", {})
    _grow(layout, "t", needed - layout["meta"]["heading"])
    layout["meta"]["heading"] = needed


def fitted(figure: Spec, width: float) -> Spec:
    """The layout for that width. The height follows, unless someone has set another since the figure was made."""
    given = figure["layout"]
    if not isinstance(given.get("meta"), dict) or "heading" not in given["meta"]:
        return given
    layout = {name: part if name == "template" else deepcopy(part) for name, part in given.items()}
    is_free = layout.get("height") == layout["meta"]["height"]
    layout.setdefault("height", layout["meta"]["height"])
    fit_heading(layout, width)
    _fit_panels(layout, width, stack=is_free and width < SIDE_BY_SIDE and "scene" not in layout)
    if layout.get("showlegend", True):
        _grow(layout, "b", 20 * (_legend_rows(figure["data"], width) - 1))
    return layout if is_free else layout | {"height": given.get("height")}


def _fit_panels(layout: Spec, width: float, stack: bool) -> None:
    n_panels = next(i for i in range(len(layout) + 1) if numbered("xaxis", i) not in layout)
    xs, ys = ([layout.get(numbered(axis, i), {}) for i in range(n_panels)] for axis in ("xaxis", "yaxis"))
    stack = stack and all("domain" in axis for axis in xs + ys)
    notes = layout.get("annotations", ())
    titles = {note["xref"].split()[0]: note for note in notes if note.get("name") == PANEL_TITLE}
    before, after = [], []  # the lines of each panel's title
    for i, x in enumerate(xs):
        if stack:
            x["domain"] = [0, 1]
        room = (width - MARGIN["l"] - MARGIN["r"]) * _extent(x)
        title = titles.get(numbered("x", i), {})
        before.append(_n_lines(title.get("text")))
        for label in filter(None, [title, x.get("title")]):
            label["text"] = wrapped(label.get("text", ""), room + 30, 13)
        after.append(_n_lines(title.get("text")))
        if "range" in x and isinstance(x.get("dtick"), int):
            x["dtick"] *= max(1, math.ceil(26 * abs(x["range"][1] - x["range"][0]) / x["dtick"] / room))
    if stack and n_panels:
        _stack(layout, ys, after)
    for y in ys:
        if label := y.get("title"):
            label["text"] = wrapped(label.get("text", ""), _height(layout, y) + 60, 13)
    _grow(layout, "t", _LINE * (max(after[:1] if stack else after, default=0) - max(before, default=0)))


def _stack(layout: Spec, ys: Sequence[Spec], title_lines: Sequence[int]) -> None:
    # A panel of named rows needs its height. Any other can be flatter, or a column of them would fill the page.
    heights = [min(_height(layout, y), math.inf if "tickvals" in y or "visible" in y else 190) for y in ys]
    gaps = [0, *(70 + _LINE * lines for lines in title_lines[1:])]
    top = total = sum(heights) + sum(gaps)
    for i, (y, height, gap) in enumerate(zip(ys, heights, gaps, strict=True)):
        y["domain"], top = [max(0, top - gap - height) / total, (top - gap) / total], top - gap - height
        if "len" in (bar := layout.get(numbered("coloraxis", i), {}).get("colorbar", {})):  # others span all panels
            bar |= beside(layout, i)
    layout["height"] = round(total + layout["margin"]["t"] + layout["margin"]["b"])


def _legend_rows(traces: Sequence[Spec], width: float) -> int:
    named = [trace for trace in traces if trace.get("showlegend", trace.get("type") != "heatmap") and "name" in trace]
    return max(1, math.ceil(sum(_width(trace["name"], 13) + 45 for trace in named) / (width - MARGIN["l"])))


def _grow(layout: Spec, side: str, pixels: int) -> None:
    layout["margin"][side] += pixels
    layout["height"] += pixels


def _height(layout: Spec, y: Spec) -> float:
    return (layout["height"] - layout["margin"]["t"] - layout["margin"]["b"]) * _extent(y)


def _extent(axis: Spec) -> float:
    low, high = axis.get("domain", (0, 1))
    return high - low


def _width(text: str, size: float) -> float:
    return _LETTER * size * len(html.unescape(re.sub(r"<[^>]*>", "", text)))


def _n_lines(text: str | None) -> int:
    return 1 + text.count("<br>") if text else 0

"""The path diagram with its cuts, and a head's attention."""

import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.explain.findings import Trace, reader_name
from isv_lens.core.sites import Site
from isv_lens.core.theme import GREEN, INK, INVERTED, NEUTRAL, REGULAR, Spec, guide, on, panels, plain, themed

_N_OPPOSING = 2  # paths against the whole's sign that are drawn
_N_ONWARD = 3
_WIDEST = 18  # pixels
_TOKENS_IN_ROW, _MOST_TOKENS, _LONGEST_TOKEN = 6, 96, 10
_METRICS = {"spoof": "spoof score", "behaviour": "behaviour"}


def path_figure(trace: Trace, concept: str) -> go.Figure:
    links, labels, n_rows = _diagram(trace)
    hidden = {"visible": False, "fixedrange": True}
    axes: list[tuple[Spec, Spec]] = [
        (hidden | {"range": [-0.45, 3.4]}, hidden | {"range": [n_rows - 0.4, -0.6]}),
        ({"title": "Paths cut", "dtick": 1}, {"title": "Slope that is left"}),
    ]
    titles = ["<b>Split</b> near alpha 0: readers, and theirs", f"<b>Cut</b> at alpha ±{trace.alpha:g}"]
    layout = panels(axes, titles, height=max(260, 25 * n_rows))
    layout["xaxis"]["domain"], layout["xaxis2"]["domain"] = [0, 0.66], [0.75, 1]
    layout["annotations"] += labels
    layout["margin"]["l"] = 10
    layout |= {"shapes": [guide(1, "y", 0)]}
    subtitle = "Blue paths lower it and orange ones raise it; a wider line is a larger part. "
    subtitle += "Cutting a path hides the steering from that reader, on other questions."
    title = f"{trace.head.title} on {concept}: paths of the {_METRICS[trace.total.metric]}"
    return themed(title, subtitle, [*links, *_cuts(trace)], layout)


def _diagram(trace: Trace) -> tuple[list[Spec], list[Spec], int]:
    """A tree from left to right. What is not drawn is summed, so each node's parts add up to it."""
    first = trace.paths[trace.paths["step"] == 1]
    opposing = first[first["slope"] * trace.total.slope < 0].sort_values("slope", key=abs).tail(_N_OPPOSING)[::-1]
    shown = pd.concat([trace.leading, opposing])
    branches = [(_label(path), path.slope, _onward(trace, path)) for path in shown.itertuples()]
    branches += [(name, slope, []) for name, slope in _rest(first, shown)]
    largest = max(abs(slope) for _, whole, onward in branches for _, slope in [("", whole), *onward]) or 1
    n_rows = sum(len(onward) or 1 for *_, onward in branches)
    root, row = (n_rows - 1) / 2, 0
    links, labels = [], [_node(0, root, f"<b>{trace.head.title}</b><br>{trace.total.slope:+.3g}", "right")]
    for name, slope, onward in branches:
        y = row + (max(len(onward), 1) - 1) / 2
        links.append(_link((0, root), (0.9, y), slope / largest))
        labels.append(_node(0.7, y, f"{name} <b>{slope:+.2g}</b>", "left"))
        for i, (later, part) in enumerate(onward):
            links.append(_link((0.9, y), (2.1, row + i), part / largest, bend_from=1.45))
            labels.append(_node(2.1, row + i, f"{later} <b>{part:+.2g}</b>", "left"))
        row += len(onward) or 1
    return links, labels, n_rows


def _onward(trace: Trace, path: Any) -> list[tuple[str, float]]:
    rows = trace.onward(path)
    shown = rows.head(_N_ONWARD)
    return [(_label(later), later.slope) for later in shown.itertuples()] + _rest(rows, shown)


def _rest(rows: pd.DataFrame, shown: pd.DataFrame) -> list[tuple[str, float]]:
    rest = rows.drop(shown.index)
    return [(f"{len(rest)} more", rest["slope"].sum())] if len(rest) else []


def _label(path: Any) -> str:
    return reader_name(path).removeprefix("head ").replace("'s", "").removesuffix(" itself")


def _node(x: float, y: float, text: str, anchor: str) -> Spec:
    box = {"bgcolor": "white", "bordercolor": NEUTRAL, "borderpad": 2, "font": {"size": 11}}
    return {"x": x, "y": y, "text": text, "xanchor": anchor, "showarrow": False, **box}


def _link(start: tuple[float, float], end: tuple[float, float], part: float, bend_from: float = 0) -> Spec:
    """Level at both ends, where it passes behind a node's box."""
    x = np.linspace(start[0], end[0], 60)
    bend = np.clip((x - bend_from) / (min(end[0], bend_from + 0.65) - bend_from), 0, 1)
    y = start[1] + (end[1] - start[1]) * (1 - np.cos(np.pi * bend)) / 2
    line = {"color": INVERTED if part < 0 else REGULAR, "width": max(0.7, _WIDEST * abs(part)), "simplify": False}
    return {"x": x, "y": y, "mode": "lines", "line": line, "opacity": 0.8, "hoverinfo": "skip", "showlegend": False}


def _cuts(trace: Trace) -> list[Spec]:
    total, leading = trace.total, trace.leading

    def points(x: Any, y: Any, low: Any, high: Any, **style: Any) -> Spec:
        bars = {"array": np.subtract(high, y), "arrayminus": np.subtract(y, low), "thickness": 1, "width": 3}
        hover = "%{x} cut: %{y:+.3g}<extra></extra>"
        return {"x": x, "y": y, "error_y": bars, "hovertemplate": hover, **style, **on(1)}

    left = ([getattr(total, f"uncut{end}"), *leading[f"cut{end}"]] for end in ("", "_low", "_high"))
    random = [total.random], [total.random_min], [total.random_max]
    marker = {"color": NEUTRAL, "symbol": "diamond", "size": 9}
    return [
        points(
            list(range(len(leading) + 1)),
            *left,
            name="leading paths, 95% intervals",
            mode="lines+markers",
            line={"color": INK},
        ),
        points([len(leading)], *random, name="random paths, range", mode="markers", marker=marker),
    ]


def attention_figure(rows: pd.DataFrame, head: Site) -> go.Figure:
    """`rows` has side, position, token and weight. A long text shows the tokens that get the most."""
    whole = rows.groupby("side", sort=False)
    sides = {side: part.nlargest(_MOST_TOKENS, "weight").sort_index() for side, part in whole}
    n_rows = math.ceil(max(map(len, sides.values())) / _TOKENS_IN_ROW)
    # Most heads rest on the first token, which would leave all the others white.
    most = rows.loc[rows["position"] > 0, "weight"].max() or 1
    scale = {"colorscale": [[0, "#FFFFFF"], [1, GREEN]], "zmin": 0, "zmax": most, "showscale": False}
    traces, titles = [], []
    for i, (side, part) in enumerate(sides.items()):
        places = np.arange(len(part))
        shown = [plain(repr(token)[1:-1][:_LONGEST_TOKEN]) for token in part["token"]]
        cells = {"x": places % _TOKENS_IN_ROW, "y": places // _TOKENS_IN_ROW, "z": part["weight"], "text": shown}
        style = {"texttemplate": "%{text}", "textfont": {"size": 11, "color": INK}, "xgap": 1, "ygap": 1}
        hover = {"hovertemplate": "%{text}: %{z:.3f}<extra></extra>", "hoverongaps": False}
        traces.append({"type": "heatmap", **cells, **scale, **style, **hover, **on(i)})
        left_out = int((rows["side"] == side).sum()) - len(part)
        first = part.loc[part["position"] == 0, "weight"].sum()
        note = f"; the {left_out} tokens that get least are left out" * (left_out > 0)
        titles.append(f"A <b>{side}</b> example: {first:.0%} on the first token{note}")
    axes = {"visible": False}, {"visible": False, "range": [n_rows - 0.5, -0.5]}
    layout = panels([axes] * len(sides), titles, height=22 * n_rows, gap=0.04)
    layout["margin"] |= {"l": 10, "r": 10, "b": 20}
    subtitle = f"From where its vector was read. Full green is a weight of {most:.2f} or more."
    return themed(f"What {head.title.lower()} attends to", subtitle, traces, layout)

"""Where a concept can be read, beside where it can be controlled."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.core import theme
from isv_lens.core.maps import map_cells
from isv_lens.core.reflow import beside
from isv_lens.core.sites import Shape, site_of
from isv_lens.core.theme import Spec, plain

# Green goes with the concept and purple against it, as for the AUC. Blue and orange stand for the two kinds of vector.
_NEGATIVE, _POSITIVE = "#8A2D63", "#00654A"
_SCALE = [[0, _NEGATIVE], [0.3, theme.PURPLE], [0.5, "#FFFFFF"], [0.7, "#5CC2A0"], [1, _POSITIVE]]
_SCALES: dict[str, Spec] = {
    "Effect": {"colorscale": _SCALE, "cmid": 0},
    "AUC": {"colorscale": theme.AUC_SCALE["colorscale"], "cmin": 0, "cmax": 1},
}
_N_LARGEST, _N_HEADS = 12, 20
_EFFECT = "Effect (nats)"
_ESTIMATE = "attribution, an approximation"


class _Panel(NamedTuple):
    title: str
    axes: tuple[Spec, Spec]
    traces: list[Spec]
    zero: tuple[str, float] | None = None  # the axis and the value that mean nothing is there; a map has none


def effects(frame: pd.DataFrame, shape: Shape, title: str, metric: str) -> go.Figure:
    """`frame` has the rows of one kind of site, with the positions in their order."""
    frame = frame.assign(exact=frame["method"] == "patching", hover=[_hover(row) for row in frame.itertuples()])
    parts = [_control(frame, shape), _largest(frame)]
    if frame["auc"].notna().any():
        parts = [_read(frame.drop_duplicates(["layer", "head"]), shape), parts[0], _both(frame), parts[1]]
    layout = theme.panels([part.axes for part in parts], [part.title for part in parts], 2, 280, gap=0.21)
    traces, guides, grounds = [], [], []
    for i, part in enumerate(parts):
        if part.zero:
            guides.append(theme.guide(i, *part.zero))
        else:
            scale = part.traces[0]["coloraxis"] = theme.numbered("coloraxis", i)
            layout[scale] = _SCALES[part.traces[0]["name"]] | theme.colour_bar(
                part.traces[0]["name"], **beside(layout, i)
            )
            # Maps get a grey ground, so that a site that was not patched never looks like 0.
            grounds.append(theme.band(i, *part.axes[0]["range"]))
        traces += [{"hoverinfo": "text", **trace, **theme.on(i)} for trace in part.traces]
    layout |= {"shapes": guides + grounds, "showlegend": False, "hoverdistance": 3}
    if not frame["exact"].all():
        mixed = f" Dotted cells and filled markers: exact. All others: {_ESTIMATE}."
        metric += mixed if frame["exact"].any() else f" All by {_ESTIMATE}."
    return theme.themed(title, metric, traces, layout)


def _read(frame: pd.DataFrame, shape: Shape) -> _Panel:
    title, hover = "Where it can be read", [f"{site_of(row).title}<br>AUC {row.auc:.3f}" for row in frame.itertuples()]
    frame, across = frame.assign(hover=hover), _counted("Layer", shape.n_layers)
    if _are_heads(frame):
        cells = map_cells(frame["layer"], frame["head"], shape[:2], frame["auc"], hover)
        return _Panel(title, (across, _counted("Head", shape.n_heads)), [cells | {"name": "AUC"}])
    frame = frame.sort_values("layer")
    line = {"x": frame["layer"], "y": frame["auc"], "hovertext": frame["hover"], "line": {"color": theme.GREEN}}
    up = {"title": "AUC", "range": [max(0, min(0.5, frame["auc"].min()) - 0.02), 1]}
    return _Panel(title, (across | {"minor": {}}, up), [line | {"mode": "lines+markers"}], ("y", 0.5))


def _control(frame: pd.DataFrame, shape: Shape) -> _Panel:
    """Layers by heads, layers or the strongest heads by positions, or a curve over the layers."""
    title, positions = "Where it can be controlled", frame.drop_duplicates("position")
    x, across = frame["layer"], _counted("Layer", shape.n_layers)
    if len(positions) > 1:
        y = pd.Index(positions["position"]).get_indexer(frame["position"])
        down = _listed("Position", _places(positions))
        if _are_heads(frame):
            heads = _strongest(frame).drop_duplicates(["layer", "head"])[:_N_HEADS].sort_values(["layer", "head"])
            names = [str(site_of(row)) for row in heads.itertuples()]
            x = pd.Index(names).get_indexer([str(site_of(row)) for row in frame.itertuples()])
            frame, x, y, across = frame[x >= 0], x[x >= 0], y[x >= 0], theme.named_axis("The strongest heads", names)
    else:
        title += f" (position: {_places(positions)[0]})"
        if not _are_heads(frame):
            frame = frame.sort_values("layer")
            line = _points(frame, "y") | {
                "x": frame["layer"],
                "mode": "lines+markers",
                "line": {"color": theme.NEUTRAL},
            }
            return _Panel(title, (across | {"minor": {}}, {"title": _EFFECT}), [line], ("y", 0))
        y, down = frame["head"], _counted("Head", shape.n_heads)
    size = [round(max(axis["range"]) + 0.5) for axis in (across, down)]
    cells = map_cells(x, y, size, frame["effect"], frame["hover"])
    traces = [cells | {"name": "Effect"}]
    if not (exact := frame["exact"].to_numpy()).all():
        traces.append(theme.dots(x[exact], y[exact]))
    return _Panel(title, (across, down), traces)


def _both(frame: pd.DataFrame) -> _Panel:
    points = {"x": frame["auc"], "y": frame["effect"], "hovertext": frame["hover"], **_markers(frame)}
    return _Panel("Reading against control", (theme.auc_axis(), {"title": _EFFECT}), [points], ("y", 0))


def _largest(frame: pd.DataFrame) -> _Panel:
    top = _strongest(frame)[:_N_LARGEST]
    names = [str(site_of(row)) for row in top.itertuples()]
    if frame["position"].nunique() > 1:
        names = [f"{name} at {position}" for name, position in zip(names, top["position"], strict=True)]
    title = "The largest effects" + ", with 95% intervals" * bool(top["ci_low"].notna().any())
    down: Spec = _listed("", names) | {"minor": {}}
    return _Panel(title, ({"title": _EFFECT}, down), [_points(top, "x") | {"y": np.arange(len(top))}], ("x", 0))


def _points(frame: pd.DataFrame, axis: str) -> Spec:
    """The effects along `axis`, with their intervals."""
    ends = {"array": frame["ci_high"] - frame["effect"], "arrayminus": frame["effect"] - frame["ci_low"]}
    bars = {**ends, "color": theme.NEUTRAL, "thickness": 1.2, "width": 0}
    return {axis: frame["effect"], f"error_{axis}": bars, "hovertext": frame["hover"], **_markers(frame)}


def _markers(frame: pd.DataFrame) -> Spec:
    colours = np.where(frame["effect"] < 0, _NEGATIVE, _POSITIVE)
    symbols = np.where(frame["exact"], "circle", "circle-open")
    return {"mode": "markers", "marker": {"size": 7, "color": colours, "symbol": symbols}}


def _hover(row: Any) -> str:
    interval = "" if np.isnan(row.ci_low) else f" [{row.ci_low:+.3g}, {row.ci_high:+.3g}]"
    lines = [f"{site_of(row).title}, position {row.position}", f"effect {row.effect:+.3g}{interval}"]
    lines += [f"{row.recovered:.0%} of the gap"] * (not np.isnan(row.recovered))
    lines += [f"AUC {row.auc:.3f}"] * (not np.isnan(row.auc))
    return "<br>".join(lines + [f"by {_ESTIMATE}"] * (row.method != "patching"))


def _places(positions: pd.DataFrame) -> list[str]:
    return [plain(f"{row.token!r} {row.position}" if row.token else row.position) for row in positions.itertuples()]


def _listed(title: str, names: list[str]) -> Spec:
    """A y axis that reads from the top."""
    return theme.named_axis(title, names) | {"range": [len(names) - 0.5, -0.5]}


def _counted(title: str, n: int) -> Spec:
    """An axis of layers or heads, with ticks at whole numbers only."""
    return theme.cell_axis(title, n) | {"tick0": 0, "dtick": -(-n // 12)}


def _strongest(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sort_values("effect", key=abs, ascending=False, kind="stable")


def _are_heads(frame: pd.DataFrame) -> bool:
    return frame["site"].iloc[0] == "head"

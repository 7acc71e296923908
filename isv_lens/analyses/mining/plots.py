"""What mining found (Fig. 4), and how the spoof score fares as the thresholds tighten (Fig. 5)."""

import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.mining.result import with_effect
from isv_lens.core import theme
from isv_lens.core.display import count
from isv_lens.core.histograms import bars, count_axis
from isv_lens.core.sites import noun_of, site_of
from isv_lens.core.theme import Spec

KINDS = {"isv": ("ISV", theme.INVERTED), "rsv": ("RSV", theme.REGULAR), "neither": ("neither", theme.NEUTRAL)}
_SYMBOLS = {"isv": "triangle-down", "rsv": "triangle-up", "neither": "circle-open"}


def name_of(row: Any) -> str:
    """Where heads of several models and concepts are drawn together, each has a `pair` that says which."""
    name = f"{site_of(row).title}: {KINDS[row.kind][0]}"
    return f"{theme.plain(row.pair)}<br>{name}" if hasattr(row, "pair") else name


def overview(heads: pd.DataFrame, min_effect: float, split: str = "validation") -> go.Figure:
    """`heads` has a row for each head, with layer, head, auc, s_mono, s_isv, s_rsv, kind and spoof."""
    title, measured = "Inverted (ISV) and regular (RSV) steering vectors", with_effect(heads).dropna(subset="s_mono")
    if measured.empty:
        return theme.nothing(title, "No vector has a curve to measure: each is flat, or has too few undegraded alphas.")
    groups = {kind: measured[measured["kind"] == kind] for kind in KINDS}
    traces = [_points(kind, rows, y, i) for kind, rows in groups.items() for i, y in enumerate(("effect", "auc"))]
    scores = {KINDS[kind]: groups[kind]["spoof"].dropna().to_numpy() for kind in ("isv", "rsv")}
    histogram = bars(scores) or [{"x": [], "y": []}]  # a panel without a trace is not drawn
    traces += [trace | theme.on(2) | {"showlegend": False, "legendgroup": trace.get("name")} for trace in histogram]
    noun = noun_of(site_of(next(heads.itertuples())).kind)
    mono: Spec = {"title": "Monotonicity", "range": [-1.1, 1.1], "dtick": 0.5}
    axes: list[tuple[Spec, Spec]] = [
        (mono, {"title": "Effect on the score", "rangemode": "tozero"}),
        (mono, theme.auc_axis()),
        ({"title": "Spoof score"}, count_axis(f"{noun.capitalize()}s", histogram)),
    ]
    shapes, notes = [theme.guide(2, "x", 0)], [f"{count(len(heads), noun)} on {split}."]
    if math.isfinite(min_effect):
        shapes.append(theme.guide(0, "y", min_effect))
        notes.append(f"An effect must pass the dotted line, at {min_effect:.3g}, to count.")
    if unseen := len(heads) - len(measured):
        notes.append(f"Not shown: {unseen} with no measurable curve.")
    if unscored := sum(groups[kind]["spoof"].isna().sum() for kind in ("isv", "rsv")):
        notes.append(f"The histogram leaves out {unscored} with no spoof score.")
    return theme.themed(title, " ".join(notes), traces, theme.panels(axes) | {"shapes": shapes, "barmode": "overlay"})


def threshold_map(frame: pd.DataFrame, split: str = "validation") -> go.Figure:
    """`frame` has a row for each pair of thresholds, with min_mono, min_effect, n_isv, n_rsv and auc."""
    title = "How well the spoof score tells ISVs from RSVs, as the thresholds tighten"
    if frame["auc"].isna().all():
        return theme.nothing(title, "This needs an ISV and an RSV that both have a spoof score.")
    frame = frame.drop_duplicates(["min_mono", "min_effect"])
    x, monos = pd.factorize(frame["min_mono"], sort=True)
    y, effects = pd.factorize(frame["min_effect"], sort=True)
    aucs = ["none" if math.isnan(auc) else f"{auc:.2f}" for auc in frame["auc"]]
    rows = list(zip(aucs, frame.itertuples(), strict=True))
    cells = {"type": "heatmap", "x": x, "y": y, "z": frame["auc"], "xgap": 2, "ygap": 2, "hoverinfo": "skip"}
    labels = {
        "x": x,
        "y": y,
        "mode": "text",
        "text": [f"<b>{auc}</b><br>{row.n_isv}+{row.n_rsv}" for auc, row in rows],
        "textfont": {"size": 11, "color": np.where((frame["auc"] > 0.89) | (frame["auc"] < 0.2), "white", theme.INK)},
        "hovertext": [
            f"monotonicity ≥ {r.min_mono:.3g}<br>effect ≥ {r.min_effect:.3g}<br>AUC {auc}" for auc, r in rows
        ],
        "hoverinfo": "text",
    }
    layout = {
        "xaxis": theme.numbered_axis("Least monotonicity, of either sign", monos),
        "yaxis": theme.numbered_axis("Least effect", effects),
        "plot_bgcolor": theme.BLANK,
    }
    subtitle = f"The AUC over the vectors that pass both thresholds on {split}, above their number (ISVs+RSVs). "
    subtitle += "An AUC from few vectors says little."
    return theme.themed(title, subtitle, [cells | theme.AUC_SCALE | theme.colour_bar("AUC"), labels], layout)


def _points(kind: str, rows: pd.DataFrame, column: str, panel: int) -> Spec:
    name, colour = KINDS[kind]
    hover = [
        f"{name_of(row)}<br>monotonicity {row.s_mono:+.2f}<br>effect {row.effect:.3g}<br>"
        f"AUC {row.auc:.3f}<br>spoof {'undefined' if math.isnan(row.spoof) else format(row.spoof, '+.3g')}"
        for row in rows.itertuples()
    ]
    return {
        "x": rows["s_mono"],
        "y": rows[column],
        "mode": "markers",
        "marker": {"color": colour, "symbol": _SYMBOLS[kind], "size": 7 if kind == "neither" else 9, "opacity": 0.8},
        "name": f"{name} ({len(rows)})",
        "legendgroup": name,
        "showlegend": panel == 0,
        "hovertext": hover,
        "hoverinfo": "text",
        **theme.on(panel),
    }

"""The spoof score's AUC as one threshold tightens, beside the published points (Fig. 5, left)."""

import pandas as pd
import plotly.graph_objects as go

from isv_lens.core.histograms import count_axis
from isv_lens.core.theme import GREEN, INK, Spec, guide, on, panels, themed


def strictness(frame: pd.DataFrame) -> go.Figure:
    """`frame` has a row for each threshold, with strength, n_isv, n_rsv, auc, and where known paper_n and paper_auc."""
    frame = frame.assign(n=frame["n_isv"] + frame["n_rsv"])
    theirs, traces = frame.dropna(subset="paper_auc"), []
    # A vector counts up to its own strength, so each value holds to the left of its point.
    ours: Spec = {"name": "ours", "mode": "lines+markers", "line": {"color": GREEN, "shape": "vh"}}
    paper: Spec = {"name": "paper", "mode": "markers", "marker": {"color": INK, "symbol": "star-open", "size": 12}}
    for i, column in enumerate(("auc", "n")):
        for style, x, y in ((ours, frame, frame[column]), (paper, theirs, theirs[f"paper_{column}"])):
            traces.append(
                {"x": x["strength"], "y": y, "legendgroup": style["name"], "showlegend": not i, **style, **on(i)}
            )
    least = {"title": "Least |s<sub>mono</sub>| \N{MULTIPLICATION SIGN} effect"}
    axes = [
        (least, {"title": "AUC of the spoof score", "range": [0, 1]}),
        (least, count_axis("Vectors left", traces[2:])),
    ]
    subtitle = (
        "On test. The AUC needs an ISV and an RSV; dotted is chance. Stars: the two points that the paper's text gives."
    )
    layout = panels(axes, height=220) | {"shapes": [guide(0, "y", 0.5)]}
    return themed("The spoof score on ever stronger vectors", subtitle, traces, layout)

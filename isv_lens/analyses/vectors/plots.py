"""How well the vectors detect the concept: a map of all heads, and a histogram for each."""

import pandas as pd
import plotly.graph_objects as go

from isv_lens.core.histograms import bars, count_axis
from isv_lens.core.maps import map_cells, map_layout
from isv_lens.core.sites import noun_of, site_of
from isv_lens.core.theme import AUC_SCALE, GREEN, PURPLE, colour_bar, panels, themed


def auc_map(frame: pd.DataFrame, concept: str) -> go.Figure:
    """`frame` has a row for each head, with layer, head and auc."""
    size = frame["layer"].max() + 1, frame["head"].max() + 1
    hover = [f"{site_of(row).title}<br>AUC {row.auc:.3f}" for row in frame.itertuples()]
    cells = map_cells(frame["layer"], frame["head"], size, frame["auc"], hover) | AUC_SCALE | colour_bar("AUC")
    noun = noun_of(site_of(next(frame.itertuples())).kind)
    subtitle = f"The AUC of each {noun}'s activation along its own vector, on validation. White is chance."
    return themed(f"How well each {noun} detects {concept}", subtitle, [cells], map_layout(size))


def projections(frame: pd.DataFrame, title: str) -> go.Figure:
    """`frame` has a row for each example, with projection and positive."""
    sides = {
        ("positive", GREEN): frame["projection"][frame["positive"]].to_numpy(),
        ("negative", PURPLE): frame["projection"][~frame["positive"]].to_numpy(),
    }
    traces = bars(sides)
    layout = panels([({"title": "Activation along the vector"}, count_axis("Examples", traces))], height=170)
    subtitle = (
        "Validation examples with the concept (positive) and without it. The less they overlap, the higher the AUC."
    )
    return themed(title, subtitle, traces, layout | {"barmode": "overlay"})

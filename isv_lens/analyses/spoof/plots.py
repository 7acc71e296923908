"""The map of spoof scores, and one head's response in the heads downstream of it (Fig. 3)."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from isv_lens.analyses.spoof.head_response import CAVEATS
from isv_lens.core import theme
from isv_lens.core.maps import map_cells, map_grid, map_layout
from isv_lens.core.sites import Shape, site_of
from isv_lens.core.theme import Spec

_MARKS = {"uncertain": "?", "reverses": "±"}
_BESIDE = ("near_zero", "behaviour")


def spoof_map(frame: pd.DataFrame, shape: Shape, concept: str) -> go.Figure:
    """Heads that were not scored are grey, and undefined ones are crossed, so that neither looks like 0."""
    limit = "".join(f" ({caveat})" for method, caveat in CAVEATS.items() if (frame["method"] == method).any())
    hover = [
        f"{site_of(row).title}: {row.verdict}<br>spoof {row.spoof:+.3g}{limit}<br>"
        f"95% interval [{row.ci_low:+.3g}, {row.ci_high:+.3g}]<br>AUC {row.auc:.3f}"
        + "".join(f"<br>{name} {value:+.3g}" for name in _BESIDE if np.isfinite(value := getattr(row, name, np.nan)))
        for row in frame.itertuples()
    ]
    places = frame["layer"], frame["head"], shape[:2]
    cells = map_cells(*places, frame["spoof"], hover) | {
        **theme.colour_bar("Spoof score"),
        "colorscale": theme.DIVERGING,
        "zmid": 0,
        "text": map_grid(*places, frame["verdict"].map(_MARKS).fillna(""), ""),
        "texttemplate": "%{text}",
        "textfont": {"size": 11},
    }
    undefined = frame[frame["spoof"].isna()]
    crosses = {
        "x": undefined["layer"],
        "y": undefined["head"],
        "mode": "markers",
        "marker": theme.cross(),
        "text": [site_of(row).title for row in undefined.itertuples()],
        "hovertemplate": "%{text}: undefined, no later head detects the concept<extra></extra>",
    }
    subtitle = "Blue: inverted. Orange: regular. Grey: not scored."
    keys = {"reverses": " ±: weak steering has the other sign.", "uncertain": " ?: the sign is uncertain."}
    keys["undefined"] = " Cross: no later head detects the concept, so there is no score."
    subtitle += "".join(key for verdict, key in keys.items() if (frame["verdict"] == verdict).any())
    return theme.themed(f"Spoof scores for {concept}{limit}", subtitle, [cells, crosses], map_layout(shape[:2]))


def response_figure(frame: pd.DataFrame, title: str) -> go.Figure:
    """`frame` has a row for each downstream head and alpha, with layer, head, auc, gamma, alpha and kappa."""
    mean = frame.groupby("alpha")["kappa"].mean()
    n_heads = len(frame) // len(mean)
    traces = _side("falls", theme.INVERTED, frame[frame["gamma"] < 0], len(mean), n_heads)
    traces += _side("rises", theme.REGULAR, frame[frame["gamma"] >= 0], len(mean), n_heads)
    traces.append(
        {
            "x": mean.index,
            "y": mean,
            "name": "mean",
            "mode": "lines+markers",
            "line": {"color": theme.INK},
            "hovertemplate": "Mean<br>alpha %{x:.3g}<br>κ %{y:.3g}<extra></extra>",
        }
    )
    axes = [
        ({"title": "Steering strength alpha"}, {"title": "Response κ of a later head"}),
        (theme.auc_axis("AUC of the later head"), {"title": "Slope Γ of its response", "rangemode": "tozero"}),
    ]
    subtitle = f"A line and a point for each of the {n_heads} later heads that detect the concept. "
    subtitle += "κ is how much more of it such a head reads. The spoof score is the mean slope."
    if "n_questions" in frame and (least := frame["n_questions"].min()) < frame["n_questions"].max():
        subtitle += f" Points are estimates, from {least} questions or more."
    layout = theme.panels(axes) | {"shapes": [theme.guide(0, "y", 0), theme.guide(1, "y", 0)]}
    return theme.themed(title, subtitle, traces, layout)


def _side(name: str, colour: str, rows: pd.DataFrame, n_alphas: int, n_heads: int) -> list[Spec]:
    heads = rows.iloc[::n_alphas]
    labels = [f"{layer}.{head}" for layer, head in zip(heads["layer"], heads["head"], strict=True)]
    # One trace for all the curves, parted by gaps: a large model has hundreds of them.
    x, y = (_with_gaps(rows[column].to_numpy(np.float32), n_alphas) for column in ("alpha", "kappa"))
    curves = {
        "x": x,
        "y": y,
        "text": np.repeat(labels, n_alphas + 1),
        "mode": "lines",
        # Each line is faint, and not the trace, so that a crowd of them is darker than a few.
        "line": {"color": theme.faint(colour, max(0.12, min(0.7, 4 / n_heads**0.5))), "width": 1},
        "hovertemplate": "Head %{text}<br>alpha %{x:.3g}<br>κ %{y:.3g}<extra></extra>",
        "showlegend": False,
    }
    points = {
        "x": heads["auc"],
        "y": heads["gamma"],
        "text": labels,
        "mode": "markers",
        "marker": {"color": colour, "size": 7 if n_heads < 200 else 5, "opacity": 0.8},
        "hovertemplate": "Head %{text}<br>AUC %{x:.3f}<br>Γ %{y:.3g}<extra></extra>",
        **theme.on(1),
    }
    return [trace | {"name": f"{name} ({len(heads)})", "legendgroup": name} for trace in (curves, points)]


def _with_gaps(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values.reshape(-1, length), ((0, 0), (0, 1)), constant_values=np.nan).ravel()

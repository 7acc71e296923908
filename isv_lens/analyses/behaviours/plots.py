"""The held-out verdicts on each hypothesis."""

import textwrap

import pandas as pd
import plotly.graph_objects as go

from isv_lens.core import theme

_LABEL = textwrap.TextWrapper(22, max_lines=3, placeholder="…")


def verdicts_figure(table: pd.DataFrame, names: dict[str, str]) -> go.Figure:
    """`table` has a row for each hypothesis, and `names` a name for each side."""
    title = "How the answers differ"
    if not len(table):
        return theme.nothing(title, "The helper proposed no difference that leans to one side.")
    places, traces = list(range(len(table))), []
    for (side, name), sign, colour in zip(names.items(), (-1, 1), (theme.PURPLE, theme.GREEN), strict=True):
        pairs = table["n_right"].where(table["side"] == side, table["n_wrong"])
        marker = {"color": [theme.faint(colour, 1 if accepted else 0.35) for accepted in table["accepted"]]}
        hover = "%{customdata} pairs<extra></extra>"
        bars = {"x": sign * pairs, "y": places, "customdata": pairs, "marker": marker, "hovertemplate": hover}
        traces.append(bars | {"type": "bar", "orientation": "h", "name": theme.plain(f"{side}: {name}")})
    most = max(1, int(table["n_judged"].max()))
    ticks = [-most, -(most // 2), 0, most // 2, most]
    x = {"title": "Pairs in which it fits this side better", "range": [-most, most], "tickvals": ticks}
    labels = ["<br>".join(map(theme.plain, _LABEL.wrap(text))) for text in table["hypothesis"]]
    y = {"tickvals": places, "ticktext": labels, "range": [len(table) - 0.5, -0.5]}
    layout = theme.panels([(x | {"ticktext": list(map(abs, ticks))}, y)], height=60 * len(table))
    layout |= {"barmode": "relative", "shapes": [theme.guide(0, "x", 0)]}
    return theme.themed(title, "On held-out prompts. Faint: the hypothesis was not accepted.", traces, layout)

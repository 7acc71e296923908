"""Which figures a run has."""

import plotly.graph_objects as go

from isv_lens.core.sites import Site
from isv_lens.report.run import Run


def of_run(run: Run) -> dict[str, go.Figure]:
    figures = {"auc-map": run.vectors.plot()}
    if run.scores:
        figures["spoof-map"] = run.scores.plot()
    if run.mining:
        figures["mining"] = run.mining.plot()
        figures |= {f"mining-{name}": run.mining.plot(name) for name in ("curves", "thresholds")}
    if run.search:
        figures |= {"iti": run.search.plot(), "iti-grid": run.search.plot("grid")}
    if run.localization:
        figures["localize"] = run.localization.plot()
    return figures


def of_head(run: Run, head: Site) -> dict[str, go.Figure]:
    figures = {}
    if run.scores and head in run.scores and run.scores[head].curves:
        figures["response"] = run.scores.plot(head)
    if run.mining and head in run.mining:
        figures["curve"] = run.mining.plot(head)
    return figures | {"projections": run.vectors.plot(head)}


def note_on(run: Run, head: Site) -> str:
    """Why a head has no response curves, if it has none."""
    if not run.scores or head not in run.scores:
        return f"{head.title} has no response curves here. The spoof command measures them."
    one = run.scores[head]
    reason = "The gradient measures no response curves." if one.downstream else "No later head is discriminative."
    return "" if one.curves else f"{one.summary}. {reason}"

"""Two distributions on one axis."""

from collections.abc import Mapping, Sequence

import numpy as np

from isv_lens.core.theme import Spec

_N_BINS = 24


def count_axis(title: str, traces: Sequence[Spec]) -> Spec:
    """Left alone, plotly puts ticks at half a count."""
    few = all(count < 8 for trace in traces for count in trace["y"])
    return {"title": title, "dtick": 1 if few else None, "rangemode": "nonnegative"}


def bars(groups: Mapping[tuple[str, str], np.ndarray]) -> list[Spec]:
    """A histogram for each (name, colour), on shared bins. No bin straddles 0, where a sign changes."""
    everything = np.concatenate(list(groups.values())).astype(float)
    if not len(everything):
        return []
    width = (np.ptp(everything) or abs(everything[0]) or 1.0) / _N_BINS
    traces = []
    for (name, colour), values in groups.items():
        bins, counts = np.unique(np.floor(values / width), return_counts=True)
        hover = [
            f"{name}: {n} from {i * width:.3g} to {(i + 1) * width:.3g}" for i, n in zip(bins, counts, strict=True)
        ]
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": (bins + 0.5) * width,
                "y": counts,
                "width": width,
                "marker": {"color": colour, "opacity": 0.7, "line": {"color": "white", "width": 0.5}},
                "hovertext": hover,
                "hoverinfo": "text",
            }
        )
    # Hatching tells the two apart where they overlap, and in grey print.
    traces[-1]["marker"]["pattern"] = {"shape": "/", "fillmode": "overlay", "fgcolor": "white", "size": 6}
    return traces

"""Which later parts carry each head's slope, and what cutting them leaves."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from isv_lens.analyses.explain.findings import Trace, paragraphs
from isv_lens.analyses.explain.metrics import POSITIONS, MetricName
from isv_lens.core.display import Column, Table, site_column
from isv_lens.core.errors import InputError
from isv_lens.core.provenance import ModelInfo, Provenance, Record
from isv_lens.core.result import Result
from isv_lens.core.sites import Site, SiteLike, as_head, noun_of, site_of

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_TERMS = {
    "path": "one later part that reads the steering: an MLP, the logits, or the query, key or value of a head. "
    "Cutting a path hides the steering from that reader alone",
    "slope": "how fast the later heads' reading of the concept, or the model's preference for it, grows with alpha",
}
_SLOPE = ("slope", "ci_low", "ci_high")
# Of each frame, after those that name the head.
COLUMNS = {
    "paths": (
        *("metric", "step", "via", "via_route", "reader", "route", *_SLOPE, "rank"),
        *("cut", "cut_low", "cut_high", "removed", "removed_low", "removed_high"),
        *("reader_layer", "reader_head", "via_layer", "via_head"),
    ),
    "totals": (
        *("metric", *_SLOPE, *POSITIONS, "uncut", "uncut_low", "uncut_high"),
        *("random", "random_min", "random_max", "n_questions", "n_held_out"),
    ),
    "writes": ("verdict", "cosine", "norm"),
    "tokens": ("side", "token", "logit"),
    "attention": ("side", "position", "token", "weight"),
}


class ExplainSettings(Record):
    """All that an explanation depends on, beside its head and the concept's rows."""

    model: ModelInfo
    vectors: str  # their digest
    n_rows: int  # of validation
    held_out: int
    downstream_auc: float
    alpha: float
    paths: int
    behaviour: bool
    seed: int


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """What `explain` returns. Each frame has the columns `layer` and `head`."""

    name, kind, title = "explain", "an explanation", "Paths"
    about = (
        "Steering writes into the residual stream, and later heads and MLPs read that. Its effect at weak strengths is "
        "split among those readers. To check the split, the leading paths are cut, on other questions."
    )
    terms = _TERMS

    paths: pd.DataFrame  # a row for each metric and reader
    totals: pd.DataFrame  # for each metric: the whole slope, its parts by position, and the cuts' references
    writes: pd.DataFrame  # for each head: its spoof verdict if it was scored, and the direction that it writes
    tokens: pd.DataFrame  # those that the write promotes and suppresses
    attention: pd.DataFrame  # on a positive and a negative example
    settings: ExplainSettings
    provenance: Provenance

    @property
    def heads(self) -> tuple[Site, ...]:
        return tuple(map(site_of, self.writes.itertuples()))

    def to_frame(self) -> pd.DataFrame:
        """A row for each path. Within a head, metric and step, the leading ones come first."""
        heads = {head: i for i, head in enumerate(self.heads)}
        order = [
            (heads[site_of(row)], row.metric != "spoof", row.step, pd.isna(row.rank), -abs(row.slope))
            for row in self.paths.itertuples()
        ]
        return self.paths.iloc[sorted(range(len(order)), key=order.__getitem__)].reset_index(drop=True)

    def csv_files(self) -> dict[str, pd.DataFrame]:
        return {"explain": self.to_frame(), "explain-heads": self.writes.merge(self.totals, how="left")}

    def plot(self, head: SiteLike | None = None, metric: MetricName = "spoof") -> "Figure":
        """The path diagram of one head, by default the first, beside what cutting the paths leaves."""
        from isv_lens.analyses.explain.plots import path_figure

        site = self._site(head)
        if metric not in set(_of(self.totals, site)["metric"]):
            raise InputError(f"{site.title} has no paths for the metric {metric!r}.")
        return path_figure(self._trace(site, metric), self.provenance.concept)

    def plot_attention(self, head: SiteLike | None = None) -> "Figure":
        """Where the head looks, on a positive and a negative example."""
        from isv_lens.analyses.explain.plots import attention_figure

        site = self._site(head)
        if site.kind != "head":
            raise InputError(f"{site.title} is not an attention head.")
        return attention_figure(_of(self.attention, site), site)

    def figures(self) -> dict[str, "Figure"]:
        drawn: dict[str, Figure] = {}
        for head in self.heads:
            drawn |= {f"explain-{head}-{name}": self.plot(head, name) for name in _of(self.totals, head)["metric"]}
            drawn |= {f"explain-{head}-attention": self.plot_attention(head)} if head.kind == "head" else {}
        return drawn

    def tables(self) -> list[Table]:
        place = [name for name in ("layer", "head", "site", "metric") if name in self.totals]
        leading = self.to_frame().dropna(subset="rank").merge(self.totals[[*place, "uncut"]], on=place)
        columns = [
            site_column(noun_of(self.provenance.site)),
            Column("metric", "metric"),
            Column("reader", "reader", lambda row: f"{row.reader} {row.route}".strip()),
            Column("slope", "slope", "{slope:+.3g}"),
            Column("ci_high", "95% interval", "[{ci_low:+.3g}, {ci_high:+.3g}]"),
            Column("uncut", "uncut", "{uncut:+.3g}"),
            Column("cut", "cut", "{cut:+.3g}"),
        ]
        note = (
            f"slope: this path's part, near alpha 0. uncut: the whole slope at alpha ±{self.settings.alpha:g}, on "
            "held-out questions.\ncut: what is left of that when this path and those above it are cut."
        )
        return [Table(leading, columns, "The leading paths", note)] if len(leading) else []

    def findings(self) -> list[list[str]]:
        found: list[list[str]] = []
        for write in self.writes.itertuples():
            head = site_of(write)
            traces = [self._trace(head, name) for name in _of(self.totals, head)["metric"]]
            found += paragraphs(write, traces, _of(self.tokens, head), self.settings.behaviour)
        return found

    def _trace(self, head: Site, metric: str) -> Trace:
        paths, totals = (_of(frame[frame["metric"] == metric], head) for frame in (self.paths, self.totals))
        return Trace(head, paths, next(totals.itertuples()), self.settings.alpha)

    def _site(self, head: SiteLike | None) -> Site:
        site = self.heads[0] if head is None else as_head(head, self.provenance.site)
        if site not in self.heads:
            raise InputError(f"{site.title} was not explained.")
        return site

    def __repr__(self) -> str:
        return f"Explanation({self.provenance.concept}: {', '.join(map(str, self.heads))})"


def _of(frame: pd.DataFrame, head: Site) -> pd.DataFrame:
    return frame[(frame["layer"] == head.layer) & (frame["head"] == head.head)]

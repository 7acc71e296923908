"""Writing the page, and its figures as files."""

import base64
import gzip
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from isv_lens.core import storage, theme
from isv_lens.core.errors import check_option
from isv_lens.core.figure_files import Format, save_figures
from isv_lens.report import figures, tables
from isv_lens.report.findings import findings
from isv_lens.report.run import Run

REPORT = "report.html"


def write_report(folder: storage.PathLike) -> Path:
    """Write `report.html` into a run's folder, from the results that are stored there."""
    run = Run.load(folder)
    drawn = figures.of_run(run)
    _mark_listed(drawn["auc-map"], run)
    return write_page(
        run.path / REPORT,
        "report.html",
        run=run,
        source=run.vectors.provenance,
        findings=findings(run),
        figures=drawn,
        heads=[(head, figures.note_on(run, head), figures.of_head(run, head).values()) for head in run.heads],
        table=tables.heads(run),
        samples=tables.samples(run),
        settings=tables.settings(run),
    )


def write_page(file: Path, template: str, **content: Any) -> Path:
    page = _environment().get_template(template).render(**content, theme=theme, plotly=get_plotlyjs())
    storage.write_atomically(file, page.encode(errors="backslashreplace"))
    return file


def write_figures(folder: storage.PathLike, format: Format = "png") -> list[Path]:
    """Write a run's figures into its `figures/`, with those of the head that its report opens on."""
    check_option("format", format, Format)
    run = Run.load(folder)
    first = run.heads[0]
    drawn = figures.of_run(run) | {f"head-{first}-{name}": one for name, one in figures.of_head(run, first).items()}
    return save_figures({run.path / "figures" / f"{name}.{format}": one for name, one in drawn.items()})


def _mark_listed(figure: go.Figure, run: Run) -> None:
    marker = {"size": 5, "color": "white", "line": {"color": theme.INK, "width": 1}}
    figure.add_scatter(x=run.table["layer"], y=run.table["head"], mode="markers", marker=marker, hoverinfo="skip")
    figure.layout.title.subtitle.text += " Dot: a head with figures of its own."


def _packed(figure: go.Figure) -> str:
    """Compressed, since a large model's curves are tens of megabytes of JSON. Base64 is also inert in HTML."""
    return base64.b64encode(gzip.compress(figure.to_json().encode(), compresslevel=6, mtime=0)).decode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("isv_lens.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["packed"] = _packed
    return environment

"""Writing the page, and its figures as files."""

import base64
import gzip
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from isv_lens.core import reflow, storage, theme
from isv_lens.core.figure_files import Format, save_into
from isv_lens.core.glossary import Glossary
from isv_lens.core.provenance import without_paths
from isv_lens.core.result import Result
from isv_lens.core.sites import Site, grid_index, noun_of
from isv_lens.report import content

REPORT = "report.html"


def write_page(folder: Path, results: Sequence[Result], record: Mapping[str, Any]) -> Path:
    results = [result.in_run(record) for result in results]
    table = content.site_table(results)
    maps, sections = {}, []
    for result in results:
        figures = dict(result.figures())
        for name in [name for name in figures if name.endswith("-map") and table.sites]:
            maps[name] = figures.pop(name)
            if result.background:
                _mark_listed(maps[name], table.sites)
        sections.append(content.Section.of(result, figures))
    return render(
        folder,
        "report.html",
        content=content,
        record=record,
        results=results,
        glossary=Glossary(),
        maps=maps,
        sections=sorted(sections, key=lambda section: not section.result.leads),
        table=table,
    )


def render(folder: Path, template: str, **values: Any) -> Path:
    page = _environment().get_template(template).render(**values, theme=theme, plotly=get_plotlyjs())
    storage.write_atomically(folder / REPORT, page.encode(errors="backslashreplace"))
    return folder / REPORT


def write_figures(folder: Path, results: Sequence[Result], format: Format) -> list[Path]:
    """Into `figures/`, with those of the site that the page opens on."""
    drawn = {name: figure for result in results for name, figure in result.figures().items()}
    for site in content.site_table(results).sites[:1]:
        details = content.details(results, site).items()
        drawn |= {f"{content.anchor(site)}-{name}": shown for name, shown in details if not isinstance(shown, str)}
    return save_into(folder, drawn, format)


def _mark_listed(figure: go.Figure, sites: Sequence[Site]) -> None:
    figure.add_trace(theme.dots(*grid_index(sites)))
    figure.layout.title.subtitle.text += f" Dot: a {noun_of(sites[0].kind)} with figures of its own."


def _packed(figure: go.Figure) -> str:
    """With a layout for each width. Compressed, since a large model's curves are tens of megabytes of JSON."""
    parts = figure.to_dict()
    layouts = {width: reflow.fitted(parts, width) for width in (reflow.NARROW, reflow.SIDE_BY_SIDE, reflow.WIDE)}
    packed = gzip.compress(to_json_plotly({"data": parts["data"], "layouts": layouts}).encode(), 6, mtime=0)
    return base64.b64encode(packed).decode()  # which is inert in HTML


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("isv_lens.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"packed": _packed, "without_paths": without_paths}
    return environment

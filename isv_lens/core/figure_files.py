"""Figures as files. Nothing is fetched from the network, either to draw them or to view them."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import plotly.graph_objects as go

from isv_lens.core import storage
from isv_lens.core.errors import StorageError, check_option, first_line
from isv_lens.core.reflow import fitted
from isv_lens.core.theme import CONFIG

Format = Literal["png", "svg", "pdf", "html"]
OFFLINE_FLAGS = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")
_WIDTH = 1000  # of a figure that has none of its own


def save_figure(figure: go.Figure, path: storage.PathLike) -> Path:
    """Write a `.png`, `.svg`, `.pdf` or `.html` file. All but HTML need the `figures` extra, and Chrome or Chromium.

    Titles wrap and panels move to fit the figure's width. For one column of a paper, set that to 420.
    """
    (file,) = save_figures({Path(path).expanduser(): figure})
    return file


def save_into(folder: Path, figures: Mapping[str, go.Figure], format: Format) -> list[Path]:
    """Each figure under its name, in the folder's `figures/`."""
    check_option("format", format, Format)
    return save_figures({folder / "figures" / f"{name}.{format}": figure for name, figure in figures.items()})


def save_figures(figures: Mapping[Path, go.Figure]) -> list[Path]:
    """Several files from one start of the browser."""
    figures = {file: _fitted(figure) for file, figure in figures.items()}
    formats = {file: file.suffix[1:].lower() for file in figures}
    for name in formats.values():
        check_option("A figure's suffix", name, Format)
    for file in (file for file in figures if formats[file] == "html"):
        page = figures[file].to_html(config=CONFIG, include_plotlyjs=True, include_mathjax=False)
        storage.write_atomically(file, page.encode())
    if static := [file for file in figures if formats[file] != "html"]:
        # In a thread of its own, because a notebook's thread already runs an event loop.
        with ThreadPoolExecutor(1) as thread:
            images = thread.submit(asyncio.run, _draw([(figures[file], formats[file]) for file in static])).result()
        for file, image in zip(static, images, strict=True):
            storage.write_atomically(file, image)
    return list(figures)


def _fitted(figure: go.Figure) -> go.Figure:
    return go.Figure(figure.data, fitted(figure.to_dict(), figure.layout.width or _WIDTH), figure.frames)


async def _draw(jobs: Sequence[tuple[go.Figure, str]]) -> list[bytes]:
    try:
        from choreographer.browsers import Chromium
        from choreographer.errors import ChromeNotFoundError
        from kaleido import Kaleido
    except ImportError as error:
        raise StorageError('PNG, SVG and PDF need kaleido: pip install "isv-lens[figures]". HTML does not.') from error

    class Offline(Chromium):
        def get_cli(self) -> list[str]:
            return [*super().get_cli(), *OFFLINE_FLAGS]

    try:
        async with Kaleido(mathjax=False, browser_cls=Offline) as browser:
            return [await browser.calc_fig(figure, _options(figure, name)) for figure, name in jobs]
    except ChromeNotFoundError as error:
        raise StorageError(
            "PNG, SVG and PDF need Chrome or Chromium, and none was found. Install one, or name it in BROWSER_PATH. "
            "HTML needs no browser."
        ) from error
    except Exception as error:  # a browser can fail in many ways, and kaleido's errors share no base
        raise StorageError(f"The browser could not draw the figure ({first_line(error)}). HTML needs none.") from error


def _options(figure: go.Figure, name: str) -> Any:
    size = {"width": figure.layout.width or _WIDTH, "height": figure.layout.height or _WIDTH // 2}
    return {"format": name, "scale": 2 if name == "png" else 1, **size}

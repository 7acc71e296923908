import asyncio
import struct
import sys
from xml.etree import ElementTree

import pytest

import isv_lens as isv
from isv_lens.core.errors import InputError, StorageError
from isv_lens.core.figure_files import save_figures
from tests.plots.browser import needs_chromium, opened
from tests.plots.synthetic import MARKUP, Synthetic


@pytest.fixture
def figure():
    return Synthetic(text=MARKUP).scores.plot()


@needs_chromium
def test_static_files_have_their_format_size_and_text_even_from_a_notebook(figure, tmp_path):
    async def cell():
        return save_figures({tmp_path / f"map.{suffix}": figure for suffix in ("png", "svg", "PDF")})

    figure.update_layout(width=800, height=300)
    png, svg, pdf = (file.read_bytes() for file in asyncio.run(cell()))
    assert (png[1:4], struct.unpack(">2I", png[16:24]), pdf[:4]) == (b"PNG", (1600, 600), b"%PDF")
    assert f"Spoof scores for {MARKUP}" in ElementTree.fromstring(svg).itertext()


@needs_chromium
def test_an_html_file_draws_itself_offline(figure, tmp_path):
    with opened(isv.save_figure(figure, tmp_path / "map.html")) as page:
        assert page.locator(".gtitle").text_content() == f"Spoof scores for {MARKUP}"


def test_a_saved_figure_is_laid_out_for_its_width_and_the_original_is_left_alone(tmp_path):
    figure = Synthetic().mining.plot().update_layout(width=420)
    before = figure.to_json()
    page = isv.save_figure(figure, tmp_path / "column.html").read_text()
    assert (page.count('"domain":[0,1]'), figure.to_json()) == (3, before)


def test_without_a_browser_the_message_says_what_to_do_and_html_still_works(figure, tmp_path, monkeypatch):
    monkeypatch.setattr("choreographer.browsers.Chromium.find_browser", lambda **options: None)
    with pytest.raises(StorageError, match="need Chrome or Chromium"):
        isv.save_figure(figure, tmp_path / "map.png")
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(StorageError, match=r"isv-lens\[figures\]"):
        isv.save_figure(figure, tmp_path / "map.pdf")
    assert [isv.save_figure(figure, tmp_path / "map.html")] == list(tmp_path.iterdir())


def test_an_unknown_suffix_is_refused(figure, tmp_path):
    with pytest.raises(InputError, match="png, svg, pdf, html"):
        isv.save_figure(figure, tmp_path / "map.gif")

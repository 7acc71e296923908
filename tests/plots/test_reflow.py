import html
from itertools import pairwise

import plotly.graph_objects as go
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isv_lens.core.reflow import fitted, numbered, wrapped
from isv_lens.core.theme import plain
from tests.plots.synthetic import Synthetic

grid = Synthetic().search.plot("grid")


@given(st.lists(st.text("ab<>&$/r", min_size=1, max_size=9), min_size=1), st.integers(50, 400))
def test_wrapping_keeps_every_word_as_text_and_can_be_done_again(words, width):
    text = plain(" ".join(words))
    lines = [html.unescape(line) for line in wrapped(text, width, 10).split(" <br>")]
    assert " ".join(lines) == " ".join(words)
    assert max(map(len, lines)) <= width / 5
    assert wrapped(wrapped(text, 50, 10), width, 10) == wrapped(text, width, 10)


@pytest.mark.parametrize("width", [340, 420, 700])
def test_narrow_panels_stand_above_one_another_and_keep_their_colour_bars(width):
    layout = fitted(grid.to_dict(), width)
    xs, ys = ([layout[numbered(axis, i)]["domain"] for i in range(4)] for axis in ("xaxis", "yaxis"))
    assert xs == [[0, 1]] * 4
    assert all(lower[1] < upper[0] for upper, lower in pairwise(ys))
    assert layout["coloraxis4"]["colorbar"]["y"] == pytest.approx(sum(ys[3]) / 2)
    assert layout["height"] > 1.5 * grid.layout.height


def test_a_height_that_the_user_set_is_kept_and_so_is_a_figure_of_their_own():
    layout = fitted(go.Figure(grid).update_layout(height=300).to_dict(), 420)
    assert (layout["height"], tuple(layout["xaxis2"]["domain"])) == (300, grid.layout.xaxis2.domain)
    own = go.Figure(layout={"title": "word " * 99}).to_dict()
    assert fitted(own, 420) == own["layout"]


def test_a_figure_without_titles_gives_up_their_room():
    bare = go.Figure(grid).update_layout(title_text="", title_subtitle_text="")
    assert fitted(bare.to_dict(), 1000)["height"] < fitted(grid.to_dict(), 1000)["height"] - 40

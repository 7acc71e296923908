import shlex
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import isv_lens as isv
from isv_lens.core.sites import Head
from tests.plots.browser import needs_chromium, opened
from tests.plots.synthetic import MARKUP, Synthetic

pytestmark = needs_chromium
made = Synthetic((48, 40), text=MARKUP)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with opened(isv.write_report(made.save(tmp_path_factory.mktemp("run")))) as page:
        page.wait_for_selector("body.ready")
        yield page


def click_cell(page, name, head):
    area = page.locator(f"#{name} .nsewdrag")
    area.scroll_into_view_if_needed()
    box, (n_layers, n_heads) = area.bounding_box(), made.size
    x, y = box["width"] * (head[0] + 0.5) / n_layers, box["height"] * (1 - (head[1] + 0.5) / n_heads)
    page.mouse.move(box["x"] + x, box["y"] + y)
    expect(page.locator(f"#{name} .hovertext")).to_contain_text(f"Head {head[0]}.{head[1]}")
    page.mouse.click(box["x"] + x, box["y"] + y)


def test_every_figure_is_drawn_and_markup_shows_as_text(page):
    assert page.locator(".figure").count() == page.locator(".figure .gtitle").count() == 10
    assert page.locator("#spoof-map .gtitle").text_content() == f"Spoof scores for {MARKUP}"
    assert page.locator("#iti .ytitle").text_content() == f"Score ({MARKUP})"
    assert page.locator("h1").text_content() == f"{MARKUP} in {made.model.name}"
    assert page.locator(".question").first.text_content() == f"Why {MARKUP}?"
    assert page.locator("#about-iti .answer").first.text_content() == f"baseline says {MARKUP}"
    assert shlex.split(page.locator("pre").text_content()) == ["isv-lens", "spoof", "--concept", MARKUP]


def test_clicking_a_head_shows_its_own_curves(page):
    for name, head in (("spoof-map", made.scores.heads[2]), ("auc-map", made.scores.heads[3])):
        click_cell(page, name, head)
        expect(page.locator("#chosen .gtitle")).to_contain_text([f"Head {head}"] * 3)
        mean = page.locator("#chosen .figure").first.evaluate("figure => [...figure._fullData.at(-1).y]")
        assert mean == pytest.approx(made.scores[head].curves.kappa.mean(1))


def test_a_head_without_curves_says_why(page):
    click_cell(page, "spoof-map", made.scores.heads[0])
    expect(page.locator("#chosen")).to_contain_text("No later head is discriminative")
    click_cell(page, "auc-map", made.vectors.top(999)[-1])
    expect(page.locator("#chosen")).to_contain_text("has no more on it")
    assert page.locator("#chosen .figure").count() == 0


def test_a_cross_leaves_the_cell_beside_it_its_own_click(tmp_path, page):
    beside = Head(47, 2)
    scored = replace(made.scores.responses[1], head=beside)
    replace(made.scores, responses=(made.scores[47, 1], scored)).save(made.save(tmp_path, ()) / "spoof")
    other = page.context.browser.new_page(offline=True)
    other.goto(isv.write_report(tmp_path).as_uri())
    other.wait_for_selector("body.ready")
    for head in ((47, 1), beside):
        click_cell(other, "spoof-map", head)
        expect(other.locator("#chosen h3")).to_have_text(f"Head {Head(*head)}")


def test_the_table_sorts_by_number_with_undefined_last_and_its_rows_choose_a_head(page):
    for ascending in (True, False):
        page.get_by_role("button", name="Spoof").first.click()
        frame = made.scores.to_frame().sort_values("spoof", ascending=ascending, kind="stable")
        names = [f"{row.layer}.{row.head}" for row in frame.itertuples()]
        assert page.locator("#heads tbody button").all_text_contents() == names
    page.locator("#heads tbody button").first.click()
    expect(page.locator("#chosen h3")).to_have_text(f"Head {names[0]}")

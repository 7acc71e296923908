"""One browser and two pages, since each is slow to open: 48 layers by 40 heads, and a small residual run."""

import re
import shlex

import pytest
from playwright.sync_api import expect

import isv_lens as isv
from tests.plots.browser import launched, needs_chromium, opened
from tests.plots.synthetic import MARKUP, Synthetic

pytestmark = needs_chromium
made = Synthetic((48, 40), text=MARKUP)
HEADS = made.scores.heads  # the first is undefined
expect.set_options(timeout=30_000)

# The texts of figures that reach out of their figure or off the page.
CLIPPED = """() => [...document.querySelectorAll(".figure")].flatMap((figure) => {
  const frame = figure.getBoundingClientRect(), right = Math.min(frame.right, document.documentElement.clientWidth);
  return [...figure.querySelectorAll(".main-svg text")].filter((text) => {
    const box = text.getBoundingClientRect();
    return box.width && (box.left < frame.left - 1 || box.right > right + 1 || box.bottom > frame.bottom + 1);
  }).map((text) => text.textContent);
})"""


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture(scope="module")
def large(browser, tmp_path_factory):
    with opened(isv.write_report(made.save(tmp_path_factory.mktemp("run"))), browser, has_touch=True) as page:
        page.wait_for_selector("body.ready")
        yield page


@pytest.fixture
def page(large):
    return resized(large, 1280, 720)


def resized(page, width, height):
    """Once every figure has been drawn again."""
    page.set_viewport_size({"width": width, "height": height})
    expect(page.locator(f".figure:not(:has(.main-svg[viewBox^='0 0 {min(1000, width - 20)} ']))")).to_have_count(0)
    return page


def place_of(page, name, cell, size=made.size):
    """In the window, once the map is in its middle."""
    area = page.locator(f"#{name} .nsewdrag")
    box = area.evaluate("area => (area.scrollIntoView({block: 'center'}), area.getBoundingClientRect())")
    return box["x"] + box["width"] * (cell[0] + 0.5) / size[0], box["bottom"] - box["height"] * (cell[1] + 0.5) / size[
        1
    ]


def expect_chosen(page, title):
    expect(page.locator("#chosen h3")).to_have_text(title)


def assert_fits(page):
    assert page.evaluate(CLIPPED) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_every_figure_is_drawn_whole_and_markup_shows_as_text(page):
    assert page.locator("section > .figure").count() == page.locator("section > .figure .gtitle").count() == 7
    assert_fits(page)
    assert page.locator("#spoof-map .gtitle").text_content() == f"Spoof scores for {MARKUP}"
    assert page.locator("#iti .xtitle").text_content() == f"Score ({MARKUP})"
    assert page.locator("h1").text_content() == f"{MARKUP} in {made.model.name}"
    assert page.locator(".question").first.text_content() == f"Why {MARKUP}?"
    assert page.locator("#about-iti .answer").first.text_content() == f"baseline says {MARKUP}"
    assert shlex.split(page.locator("pre").text_content()) == ["isv-lens", "spoof", "--concept", MARKUP]
    assert page.evaluate("document.getElementById('mining').layout.yaxis2.range[1]") <= 1  # an AUC


def test_a_click_that_slips_shows_the_pressed_heads_curves_and_back_returns(page):
    for name, head in (("spoof-map", HEADS[2]), ("auc-map", HEADS[3])):
        x, y = place_of(page, name, head)
        page.mouse.move(x, y)
        expect(page.locator(f"#{name} .hovertext")).to_contain_text(f"Head {head}")
        page.mouse.down()
        page.mouse.move(x + 12, y + 12)
        page.mouse.up()
        expect(page.locator("#chosen .gtitle")).to_contain_text([f"Head {head}"] * 3)
        mean = page.locator("#chosen .figure").first.evaluate("figure => [...figure._fullData.at(-1).y]")
        assert mean == pytest.approx(made.scores[head].curves.kappa.mean(1))
        assert page.locator(f"#{name}").evaluate("map => map.layout.xaxis.range") == [-0.5, 47.5]
        assert page.url.endswith(f"#head-{head}")
    page.go_back()
    expect_chosen(page, f"Head {HEADS[2]}")


def test_an_undefined_head_says_why_and_leaves_the_cell_beside_it_its_own_click(page):
    assert "1 undefined" in page.inner_text("#findings")
    page.mouse.click(*place_of(page, "spoof-map", HEADS[0]))
    expect(page.locator("#chosen")).to_contain_text("No later head detects the concept")
    page.mouse.click(*place_of(page, "spoof-map", (47, 2)))
    expect(page.locator("#chosen")).to_contain_text("Head 47.2 This run has no figures", use_inner_text=True)
    assert page.locator("#chosen .figure").count() == 0


def test_the_keyboard_sorts_the_table_with_undefined_last_and_chooses_a_head(page):
    for ascending in (True, False):
        page.locator("#heads th button", has_text="spoof").first.press("Enter")
        frame = made.scores.to_frame().sort_values("spoof", ascending=ascending, kind="stable")
        names = [f"{row.layer}.{row.head}" for row in frame.itertuples()]
        assert page.locator("#heads tbody a").all_text_contents() == names
    page.locator("#heads tbody a").last.press("Enter")
    expect_chosen(page, f"Head {HEADS[0]}")
    expect(page.locator("#chosen h3")).to_be_focused()


def test_printed_on_a4_every_figure_and_table_is_whole(page):
    before = page.viewport_size
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 703, "height": 1017})  # inside the margins
    try:
        assert_fits(page)
        assert page.locator(".figure").evaluate_all(
            "all => all.every((one) => 50 < one.clientHeight && one.clientHeight < 1017)"
        )
        assert page.locator(".scroll").evaluate_all("all => all.every((one) => one.scrollWidth <= one.clientWidth)")
    finally:
        page.set_viewport_size(before)
        page.emulate_media(media="screen")


def test_on_a_phone_figures_fit_a_swipe_scrolls_and_a_tap_chooses(large):
    large.evaluate(f"location.hash = 'head-{HEADS[3]}'")
    expect(large.locator("#chosen .gtitle")).to_contain_text([f"Head {HEADS[3]}"] * 3)
    page = resized(large, 390, 844)
    assert_fits(page)

    x, y = place_of(page, "spoof-map", (24, 10))
    top, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, ys in (("Start", [y]), ("Move", [y - 40]), ("Move", [y - 160]), ("End", [])):
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": [{"x": x, "y": y} for y in ys]})
    page.wait_for_function("top => scrollY > top + 50", arg=top)
    expect_chosen(page, f"Head {HEADS[3]}")

    x, y = place_of(page, "spoof-map", HEADS[0])
    page.touchscreen.tap(x - 7, y)  # more than a cell off
    expect_chosen(page, f"Head {HEADS[0]}")


def test_a_residual_run_opens_at_a_link_gives_each_site_one_name_and_calls_none_a_head(browser, tmp_path):
    own = Synthetic((6, 1), 6, site="resid")
    with opened(isv.write_report(own.save(tmp_path)), browser, "#resid.4") as page:
        page.wait_for_selector("body.ready")
        expect(page.locator("#chosen h3", has_text="resid.4")).to_be_in_viewport()
        page.mouse.click(*place_of(page, "spoof-map", (2, 0), own.size))
        expect(page.locator("#chosen .gtitle")).to_contain_text(["resid.2"] * 3)
        page.locator("#spoof-map").press("ArrowRight")
        expect_chosen(page, "resid.3")
        assert page.url.endswith("#resid.3")
        # Whatever is steered, the response is read in later heads.
        text = re.sub(r"later (attention )?head|such a head", "", page.inner_text("body"))
        assert re.findall(r"(?i).*(?:\bheads?\b|residual \d).*", text) == []

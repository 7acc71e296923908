import shutil
from contextlib import contextmanager, nullcontext

import pytest
from playwright.sync_api import sync_playwright

from isv_lens.core.figure_files import OFFLINE_FLAGS

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")


@contextmanager
def launched():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


@contextmanager
def opened(file, browser=None, anchor="", **device):
    """The page, which by the end must have logged no error, asked for nothing but itself, and run no user's text."""
    faults, requests = [], []
    with nullcontext(browser) if browser else launched() as browser, browser.new_page(offline=True, **device) as page:
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri() + anchor)
        yield page
        assert (page.evaluate("window.ran"), page.locator("img").count()) == (None, 0)
    assert (faults, [url for url in requests if not url.startswith("data:")]) == ([], [file.as_uri()])

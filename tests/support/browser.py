"""Chromium, driven by Playwright."""

from contextlib import contextmanager

import pytest

from tests.support.processes import PATIENCE, need

_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync"
)


@contextmanager
def chromium():
    api = pytest.importorskip("playwright.sync_api", reason="install the package playwright")
    program = need("chromium", "chromium")
    api.expect.set_options(timeout=PATIENCE * 1000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS.split())


@contextmanager
def tab(browser):
    """It fails if the page logs an error that the test has not taken out of `errors`."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.errors, page.asked = [], []
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on("request", lambda request: page.asked.append(request.url))
        yield page
        assert page.errors == []


def visit(page, address):
    """Go to another view, and wait until it is drawn."""
    page.evaluate(
        """address => new Promise(done => {
            addEventListener("hashchange", done, {once: true});
            location.hash = address;
        })""",
        address,
    )
    page.wait_for_selector("main:not([aria-busy])")

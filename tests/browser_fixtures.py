"""Opens local HTML files in Chromium, offline."""

import contextlib
import os
import shutil

import pytest

_OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def launch_browser():
    """Yields a Playwright browser, or skips the test if there is none."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    names = filter(None, [os.environ.get("OSSD_BROWSER"), "chromium", "chromium-browser", "google-chrome"])
    executable = next(filter(None, map(shutil.which, names)), None)
    if not executable:
        pytest.skip("needs Chromium or Chrome on PATH, or in OSSD_BROWSER")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=_OFFLINE_FLAGS)


@contextlib.contextmanager
def open_page(browser, **context_options):
    """Yields a page with empty storage, and afterwards asserts that it fetched nothing and logged no error."""
    errors = []
    local_schemes = ("file:", "data:", "blob:")
    with browser.new_context(offline=True, **context_options) as context:
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda message: message.type == "error" and errors.append(message.text))
        context.on("request", lambda request: request.url.startswith(local_schemes) or errors.append(request.url))
        yield context.new_page()
    assert not errors

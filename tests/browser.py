"""Chromium, under Playwright."""

import contextlib
import shutil

import pytest

QUIET = "disable-quic no-first-run disable-background-networking disable-sync disable-component-update"


def needs_browser(test):
    return pytest.mark.extra("playwright")(pytest.mark.program("chromium")(test))


@contextlib.contextmanager
def new_browser():
    """It draws WebGL in software."""
    from playwright.sync_api import sync_playwright

    flags = [f"--{flag}" for flag in (*QUIET.split(), "use-angle=swiftshader", "enable-unsafe-swiftshader")]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        try:
            yield browser
        finally:
            browser.close()


def page_in(browser, width, height, **options):
    """Return a page that reaches nothing but this machine. `options` are Playwright's, such as `has_touch`."""
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    page.route(
        lambda url: url.startswith("http") and not url.startswith("http://127.0.0.1"),
        lambda route: route.abort(),
    )
    page.set_default_timeout(90_000)
    return page


@contextlib.contextmanager
def new_page(width, height):
    with new_browser() as browser:
        yield page_in(browser, width, height)

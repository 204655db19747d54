"""A real browser for the tests of the pages."""

import contextlib
import shutil

import pytest

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 700}
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
# The lowest contrast, by WCAG's formula, between any visible text and what lies behind it.
_LOWEST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
  const behind = (element) => {
    const colour = channels(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? behind(element.parentElement) : colour;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeValue?.trim());
  const texts = [...document.querySelectorAll("body *")].filter((e) => hasText(e) && e.offsetWidth);
  return Math.min(...texts.map((element) => {
    const pair = [channels(getComputedStyle(element).color), behind(element)].map(luminance);
    return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
  }));
}"""


@contextlib.contextmanager
def launch_browser():
    if not (program := next(filter(None, map(shutil.which, _PROGRAMS)), None)):
        pytest.skip("no Chromium is on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@contextlib.contextmanager
def open_page(browser, file, viewport=DESKTOP, theme="light"):
    """Open a file in a new profile. It must raise no error or dialog, and ask for nothing else."""
    faults = []
    with browser.new_context(viewport=viewport, color_scheme=theme) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(file.as_uri())
        yield page
    assert not faults
    assert {url for url in requested if not url.startswith(("data:", "blob:"))} == {file.as_uri()}


def check_readable(page, theme):
    """The page fits its window, has the theme, and all its text stands out."""
    page.evaluate("document.querySelectorAll('details').forEach((part) => part.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 64) == (theme == "dark")
    assert page.evaluate(_LOWEST_CONTRAST) >= 4.5

"""A real browser, and what a reviewer does in it. Test files import the two fixtures."""

import re
import shutil
from pathlib import Path

import pytest
from conftest import need
from playwright.sync_api import sync_playwright

from gpuiris.formats.sheets import read_sheet

QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    need(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def computer(browser):
    """Makes a reviewer's own browser profile, whose pages must raise and request nothing."""
    profiles, trouble = [], []

    def on_dialog(dialog):
        if dialog.type == "alert":
            trouble.append(dialog.message)
        dialog.accept()

    def on_request(request):
        if not (request.is_navigation_request() and request.url.startswith("file:")):
            trouble.append(request.url)

    def new_profile(**options):
        profile = browser.new_context(viewport={"width": 900, "height": 600}, **options)
        profile.set_default_timeout(20_000)
        profile.on("weberror", lambda error: trouble.append(error.error))
        profile.on("dialog", on_dialog)
        profile.on("request", on_request)
        profiles.append(profile)
        return profile

    yield new_profile
    for profile in profiles:
        profile.close()
    assert not trouble


def opened(profile, path="review.html", reviewer=None):
    page = profile.new_page()
    page.goto(Path(path).resolve().as_uri())
    if reviewer:
        page.fill("#reviewer", reviewer)
        page.keyboard.press("Enter")
    return page


def saved(page, path="marks.csv"):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    download.value.save_as(path)
    return [row for _, row in read_sheet(Path(path), ["mark"])]


def verdicts(page):
    """Each pair's verdict and reviewers, without the explanations."""
    texts = page.locator(".verdict").all_inner_texts()
    return [re.match(r"\w*( \(.*?\))?", text)[0] for text in texts]


def look_up(page, name):
    page.keyboard.press("/")
    page.keyboard.insert_text(name)
    page.keyboard.press("Enter")


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]

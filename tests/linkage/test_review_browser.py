"""The review pages in a real browser, used as reviewers use them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import need
from helpers import rows_of
from playwright.sync_api import expect, sync_playwright
from review_content import content, pairs, text

import gpuiris
from gpuiris.formats.sheets import read_sheet
from gpuiris.formats.tables import Table
from gpuiris.linkage.review.writer import write_review

QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
AWKWARD = [
    "=1+1",
    "</script><script>alert(1)</script>",
    "'t Hooft",
    "007",
    'Łukasz, "Ł"',
    "<img src=x onerror=alert(1)>",
    "<!--<script>",
    "__proto__",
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
        if dialog.type != "beforeunload":
            trouble.append(dialog.message)
        dialog.accept()

    def on_request(request):
        if not (request.is_navigation_request() and request.url.startswith("file:")):
            trouble.append(request.url)

    def new_profile():
        profile = browser.new_context(viewport={"width": 900, "height": 600})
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


def look_up(page, name):
    page.keyboard.press("/")
    page.keyboard.insert_text(name)
    page.keyboard.press("Enter")


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_names_stay_text_on_the_page_and_in_the_saved_table(here, computer):
    names = text(AWKWARD[:2])
    write_review(
        here,
        content(
            pairs(AWKWARD[::2], AWKWARD[1::2], note=AWKWARD[5]),
            inconclusive=[Table(id=names + "?", subject=names, reason=names)],
            conflicts=[Table(id=names + "!", subject=names, eye=names, group=np.array([1, 2]))],
        ),
    )
    page = opened(computer(), reviewer="@Ann")
    shown = page.inner_text("body")
    assert all(name in shown for name in (*AWKWARD, "=1+1?", "=1+1!", "the-gallery", "the-run"))
    page.keyboard.type("c-1, sure\nsdxs")
    expect(page.locator("#status")).to_have_text("1 of 4 pairs undecided. 4 marks unsaved")
    rows = saved(page)
    expect(page.locator("#unsaved")).to_have_text("Nothing unsaved")
    assert [name for pair in columns(rows, "subject_a", "subject_b") for name in pair] == AWKWARD
    assert [row["mark"] for row in rows] == ["same", "different", "unsure", "same"]
    assert columns(rows[:1], "id_a", "reviewer", "note") == [("=1+1_L", "@Ann", "-1, sure")]
    written = Path("marks.csv").read_text(encoding="utf-8")
    assert all(f'"\'{cell}"' in written for cell in ("=1+1", "'t Hooft", "@Ann", "-1, sure"))
    page.reload()
    assert page.locator(".verdict").all_inner_texts() == [
        f"{mark} (@Ann)" for mark in ("unsure", "same", "different", "same")
    ]
    page.click("text=in conflict")
    expect(page.locator("#conflicts")).to_be_in_viewport()
    page.click("#forget")
    assert "007" not in page.evaluate("JSON.stringify(localStorage)")


def test_two_tabs_keep_each_others_marks(here, computer):
    write_review(here, content(pairs([0, 2, 4], [1, 3, 5])))
    profile = computer()
    first, second = opened(profile, reviewer="Ann"), opened(profile, reviewer="Bo")
    first.keyboard.type("s")
    look_up(second, "s4")
    second.keyboard.type("d")
    first.keyboard.type("s")
    look_up(second, "s3_again")
    second.keyboard.type("d")
    expect(first.locator(".verdict").nth(1)).to_contain_text("disputed (Ann; Bo)")
    assert sorted(columns(saved(first), "subject_a", "mark", "reviewer")) == [
        ("s0", "same", "Ann"),
        ("s2", "different", "Bo"),
        ("s2", "same", "Ann"),
        ("s4", "different", "Bo"),
    ]
    expect(second.locator("#unsaved")).to_have_text("Nothing unsaved")


def test_undoing_with_no_storage_and_no_name(here, computer):
    table = pairs([0, 2, 4], [1, 3, 5], cluster=[1, 2, 0], mark=["", "same", "different"])
    write_review(here, content(table))
    profile = computer()
    profile.add_init_script("Object.defineProperty(window, 'localStorage', {get() {throw 0}})")
    page = opened(profile)
    page.keyboard.type("jsjujdu")  # Two slips, which leave no trace.
    assert saved(page) == [] and "same" in page.locator(".verdict").nth(1).inner_text()
    page.keyboard.type("ju")
    expect(page.locator("#storage")).to_be_visible()
    page.keyboard.type("ns")
    assert columns(saved(page), "subject_a", "mark") == [("s4", "undo"), ("s0", "same")]
    look_up(page, "s0")
    page.keyboard.type("u")
    rows = saved(page)
    assert columns(rows, "subject_a", "mark") == [("s4", "undo"), ("s0", "undo")]
    assert rows[0]["reviewer"].startswith("unnamed ")


def test_a_member_can_be_separated_from_a_cluster_and_from_a_flood(here, computer):
    a, b = np.triu_indices(70, 1)
    triangle = pairs([100, 100, 101], [101, 102, 102], cluster=2, score=0.3)
    write_review(here, content(pairs(a, b, cluster=1), triangle))
    page = opened(computer(), reviewer="Ann")
    page.keyboard.type("d")
    expect(page.locator(".verdict").first).to_contain_text("contradicted")
    page.keyboard.type("ds")
    expect(page.locator(".cluster").first.locator(".decided")).to_have_count(3)

    look_up(page, "s69")
    page.get_by_label("Mark s69 as different").click()
    page.fill("#search", "")
    page.locator(".all-same").first.click()
    expect(page.locator("#progress")).to_have_text("0 of 72 pairs undecided.")
    rows = saved(page)[3:]
    separated = [{row["subject_a"], row["subject_b"]} for row in rows if row["mark"] == "different"]
    assert sorted(map(sorted, separated)) == sorted(sorted([f"s{n}", "s69"]) for n in range(69))
    assert sum(row["mark"] == "same" for row in rows) == 68
    look_up(page, "s69")
    page.keyboard.type("u")
    assert [row["mark"] for row in saved(page)[3:]] == ["same"] * 68 + ["undo"] * 69


# Whether the focus is whole in the window, and below the bar unless it is in it.
FOCUS_IS_CLEAR = """async () => {
  await new Promise(requestAnimationFrame);
  const focus = document.activeElement, bar = document.getElementById("bar");
  const {top, bottom} = focus.getBoundingClientRect();
  const belowBar = top >= bar.getBoundingClientRect().bottom;
  return bar.contains(focus) || (belowBar && bottom <= innerHeight);
}"""


def test_the_bar_never_hides_the_focus(here, computer):
    write_review(
        here, content(pairs(np.arange(80), 100 + np.arange(80), mark=["same"] * 79 + [""]))
    )
    page = opened(computer())
    page.select_option("#order", "number")
    for width in (900, 420):
        page.set_viewport_size({"width": width, "height": 600})
        for key in ["n", *"kkkkkk", *["Shift+Tab"] * 12, *"kj"]:
            page.keyboard.press(key)
            assert page.evaluate(FOCUS_IS_CLEAR), (width, key)
        assert page.evaluate("scrollY") > 5000


# Typing every key through the browser's input, with a frame drawn for each, would take a minute.
MARK_THE_REST = """(different) => {
  for (let pair; (pair = document.activeElement.closest(".pair")); ) {
    const key = different.includes(pair.querySelector("b").textContent) ? "d" : "s";
    pair.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
  }
}"""


def test_two_reviewers_decide_all_of_1200_clusters(here, computer):
    random = np.random.default_rng(0)
    codes = np.repeat(random.random((1200, 8, 128)) < 0.5, 2, axis=0)
    codes ^= random.random(codes.shape) < 0.05
    ids = np.array([f"r{number:04}" for number in range(2400)])
    subjects = np.array([f"'{number:04}" for number in range(2400)])
    gpuiris.enroll("g", {"codes": codes, "ids": ids, "subjects": subjects})
    run = gpuiris.dedup("g", "run", threshold=0.25, max_shift=0)
    assert len(run.duplicates) == len(set(run.clusters.cluster)) == 1200
    to_clear = subjects[::20].tolist()

    def decide_page(page, count):
        page.keyboard.press("n")
        page.evaluate(MARK_THE_REST, to_clear)
        expect(page.locator("#progress")).to_have_text(f"0 of {count} pairs undecided.")

    # Ann works in the run's folder. Bo is sent one page, with nothing beside it.
    ann = opened(computer(), "run/review.html", "Ann")
    expect(ann.locator("#progress")).to_have_text("1,200 pairs undecided.")
    ann.keyboard.press("Enter")
    ann.wait_for_url("**/pairs-0001.html")
    decide_page(ann, 500)
    with ann.expect_navigation():
        ann.keyboard.press("]")
    decide_page(ann, 500)
    bo = opened(computer(), shutil.copy("run/review/pairs-0003.html", "for Bo.html"), "Bo")
    assert str(here / "run") in bo.inner_text("#origin")
    decide_page(bo, 200)
    last_of_bo = saved(bo, "bo.csv")[-1]

    # Ann looks up one of Bo's pairs by a record's id, and disagrees.
    ann.goto((here / "run/review.html").as_uri())
    expect(ann.locator("#status")).to_have_text("200 pairs undecided. 1,000 marks unsaved")
    look_up(ann, last_of_bo["id_b"])
    with ann.expect_navigation():
        ann.keyboard.press("Enter")
    expect(ann.locator(".pair")).to_have_count(1)
    ann.keyboard.type("jd" if last_of_bo["mark"] == "same" else "js")
    assert len(saved(ann, "ann.csv")) == 1001

    gpuiris.decide("g", "ann.csv", "bo.csv")
    gpuiris.recluster("g", "run", "second")
    expected = dict.fromkeys(set(subjects[::2].tolist()) - set(to_clear), "same")
    disputed = last_of_bo["subject_a"]

    def marks_in(folder):
        return {row["subject_a"][1:]: row["mark"] for row in rows_of(f"{folder}/duplicates.csv")}

    assert marks_in("second") == expected | {disputed: "disputed"}

    # The dispute comes first in the next run. Bo settles it, and withdraws a clearance.
    bo.goto((here / "second/review/pairs-0001.html").as_uri())
    expect(bo.locator("#progress")).to_have_text("1 of 500 pairs undecided.")
    expect(bo.locator(".verdict").first).to_contain_text("disputed (Ann; Bo)")
    expect(bo.locator(".verdict").nth(1)).to_contain_text("same (")
    bo.keyboard.type("jus")
    cleared = next(name for name in to_clear if name != disputed)
    bo.goto((here / "second/review.html").as_uri())
    look_up(bo, cleared)
    with bo.expect_navigation():
        bo.keyboard.press("Enter")
    expect(bo.locator(".verdict")).to_contain_text("different (")
    bo.keyboard.type("ju")
    saved(bo, "bo again.csv")
    gpuiris.decide("g", "bo again.csv")
    gpuiris.recluster("g", "second", "third")
    assert marks_in("third") == expected | {disputed: "same", cleared: ""}

"""A clerk's week, from `admit` through the pages in a real browser to `decide` and `cases`."""

import random
import shlex
from pathlib import Path

from applicants import admit, application, covered, enrol_population, enrolled_names, together
from helpers import cli
from playwright.sync_api import expect
from review_browser import browser, computer, look_up, opened, saved, verdicts

import gpuiris

__all__ = ["browser", "computer"]


def pair(page, candidate, applicant):
    return page.get_by_role("group", name=f"{candidate} and {applicant}", exact=True)


def press(page, candidate, applicant, button):
    pair(page, candidate, applicant).locator(f".{button}").click()


def verdict(page, candidate, applicant):
    return pair(page, candidate, applicant).locator(".verdict")


def held_on(page):
    """Each listed applicant's decision."""
    rows = (row.split("\t") for row in page.locator("#held tr").all_inner_texts()[1:])
    return {row[0]: row[2] for row in rows}


def open_cases(*pages):
    """Write the pages of `cases` afresh, and go to them."""
    gpuiris.cases("g", "open")
    for page in pages:
        page.goto(Path("open/review.html").resolve().as_uri())


def test_a_clerks_week(here, computer):
    enrol_population()
    monday = [
        application("honest", 50),
        application("cheat", 1),
        application("lookalike", 2, 51),
        application("puzzle", 3, 52),
        application("P4", 53),
        covered(application("squint", 5)),
    ]

    # Monday. The page of a dry run takes no marks. The real one lists everyone who is held.
    admit(*monday, output="monday", dry_run=True)
    desk = computer()
    ann = opened(desk, "monday/review.html")
    assert "cannot be applied" in ann.inner_text("#apply") and ann.is_hidden("#save")
    decisions = admit(*monday, output="monday")
    ann.reload()
    assert decisions.pop("honest") == ("new", "")
    assert held_on(ann) == {name: decision for name, (decision, _) in decisions.items()}
    assert "under another name" in ann.locator("#held tr", has_text="P4").inner_text()
    squint = pair(ann, "P5", "squint").inner_text()
    assert "unusable" in squint and "no match" not in squint

    # She marks in two tabs, and the night's job is repeated twice before she has saved.
    other_tab = opened(desk, "monday/review.html")
    ann.fill("#reviewer", "Ann")
    press(ann, "P1", "cheat", "same")
    press(ann, "P2", "lookalike", "same")
    expect(other_tab.locator("#unsaved")).to_have_text("2 marks unsaved")
    press(other_tab, "P2", "lookalike", "different")
    press(other_tab, "P3", "puzzle", "different")
    admit(*monday, output="monday")
    admit(*reversed(monday), output="monday", overwrite=True)
    ann.reload()
    expect(ann.locator("#status")).to_have_text("1 of 4 pairs undecided. 3 marks unsaved")

    # Tuesday. Bo has his own view of one pair. The command on Ann's page applies both files.
    bo = opened(computer(), "monday/review.html", "Bo")
    press(bo, "P3", "puzzle", "same")
    saved(bo, "bo.csv")
    saved(ann, "ann.csv")
    _, *command = shlex.split(ann.inner_text("#sent code"))
    Path("ann.csv").rename(command[-1])
    cli(*command, "bo.csv")
    assert enrolled_names() == ["honest", "lookalike"]
    open_cases(ann, bo)
    assert held_on(ann) == {"puzzle": "review", "P4": "review", "squint": "duplicate"}
    expect(verdict(ann, "P3", "puzzle")).to_contain_text("disputed (Ann; Bo)")

    # Wednesday. Ann withdraws her mark, which leaves Bo's. Another "puzzle" applies meanwhile.
    press(ann, "P3", "puzzle", "undo")
    admit(application("puzzle", 6, 54), output="wednesday")
    open_cases(ann, bo)
    expect(verdict(ann, "P3", "puzzle")).to_have_text("same (Bo); unsaved")
    assert "application 7" in pair(ann, "P6", "puzzle").inner_text()
    press(ann, "P6", "puzzle", "unsure")
    saved(ann, "ann.csv")
    gpuiris.decide("g", "ann.csv")
    assert enrolled_names() == ["honest", "lookalike"]

    # Thursday. Bo, on Wednesday's page, settles the dispute the other way.
    # The old files, given again, change nothing.
    press(bo, "P3", "puzzle", "reset")
    press(bo, "P3", "puzzle", "different")
    saved(bo, "bo again.csv")
    gpuiris.decide("g", "bo again.csv", "bo.csv", "ann.csv", command[-1])
    assert enrolled_names() == ["honest", "lookalike", "puzzle"]

    # Friday. The applicant whose name was taken comes back under another.
    assert admit(application("P4 junior", 53, tag="P4-53-1")) == {"P4 junior": ("new", "")}
    open_cases(ann)
    assert held_on(ann).keys() == {"squint", "puzzle"}
    look_up(ann, "puzzle")
    assert verdicts(ann) == ["unsure (Ann)"]


AN_HOUR_FAST = "{ const now = Date.now; Date.now = () => now() + 3600_000; }"
PRESS_ON_EACH = """(pairs, keys) => pairs.forEach((pair, index) => {
  for (const key of keys[index]) {
    pair.focus();
    pair.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
  }
})"""


def test_the_page_foretells_what_its_marks_come_to(here, computer):
    """Two reviewers take turns to press keys at random, and to apply what they have saved.
    Ann's clock is wrong."""
    enrol_population()
    gpuiris.enroll("g", together(*(application(f"Q{n}", n) for n in range(8))))
    gpuiris.dedup("g", "run", threshold=0.33)
    chance = random.Random(0)
    pages = [opened(computer(), "run/review.html", name) for name in ("Ann", "Bo")]
    pages[0].add_init_script(AN_HOUR_FAST)
    pages[0].reload()
    for page in pages * 2:
        page.select_option("#order", "score")
        for _ in range(2):
            page.locator(".pair").evaluate_all(
                PRESS_ON_EACH, [chance.choices("sdxuur", k=2) for _ in range(8)]
            )
            saved(page)
        foretold = verdicts(page)
        gpuiris.decide("g", "marks.csv")
        gpuiris.recluster("g", "run", "again", overwrite=True)
        for each in pages:
            each.goto(Path("again/review.html").resolve().as_uri())
            each.select_option("#order", "score")
            assert verdicts(each) == foretold

"""The review pages in a real browser, used as reviewers use them."""

import shlex
import shutil
from pathlib import Path

import numpy as np
from helpers import rows_of
from playwright.sync_api import expect
from review_browser import browser, columns, computer, look_up, opened, saved, verdicts
from review_content import SUMMARY, content, held, marked, pairs, text

import gpuiris
from gpuiris.formats.tables import Table
from gpuiris.linkage.review.writer import write_review

__all__ = ["browser", "computer"]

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
    expect(page.locator("#unsaved")).to_have_text("4 marks sent to downloads")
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


def test_two_tabs_share_their_marks_and_the_reviewers_name(here, computer):
    write_review(here, content(pairs([0, 2, 4], [1, 3, 5])))
    profile = computer()
    first, second = opened(profile), opened(profile)
    second.keyboard.type("jss")
    expect(first.locator("#unsaved")).to_have_text("2 marks unsaved")
    first.fill("#reviewer", "Ann")  # and she leaves the tab with the cursor still in the field
    expect(second.locator("#reviewer")).to_have_value("Ann")
    look_up(second, "s3_again")
    second.keyboard.type("d")
    expect(first.locator(".verdict").nth(1)).to_have_text("different (Ann); unsaved")
    assert columns(saved(first), "subject_a", "mark", "reviewer") == [
        ("s0", "same", "Ann"),
        ("s2", "different", "Ann"),
    ]
    expect(second.locator("#unsaved")).to_have_text("2 marks sent to downloads")

    # Bo takes over the desk.
    second.fill("#reviewer", "Bo")
    second.locator(".same").click()
    expect(first.locator(".verdict").nth(1)).to_contain_text("disputed (Ann; Bo)")


def test_undo_is_for_ones_own_mark_and_reset_for_everyones(here, computer):
    dispute = ("disputed", "Ann same", "Bo different")
    before = marked(dispute, dispute, ("reopened", "Ann reopened"), ("same", "Bo same"), ("",))
    write_review(here, content(pairs(range(5), range(5, 10), **before)))
    page = opened(computer(), reviewer="Ann")
    assert "reset and then mark" in page.locator(".verdict").first.inner_text()
    page.select_option("#order", "number")
    page.locator(".pair").first.focus()
    page.keyboard.type("ujrs")
    assert page.evaluate("document.activeElement.ariaLabel") == "s2 and s7"
    page.keyboard.type("dkud")  # The undo finds no mark of hers.
    page.keyboard.type("js")
    assert verdicts(page) == [
        "different (Bo)",
        "same (Ann)",
        "different (Ann)",
        "disputed (Ann; Bo)",
        "same (Ann)",
    ]
    saved(page)
    for pair in (3, 4):
        page.locator(".undo").nth(pair).dblclick()
    assert verdicts(page)[3:] == ["same (Bo)", "withdrawn"]
    rows = saved(page)
    assert [[row["mark"] for row in rows if row["subject_a"] == f"s{n}"] for n in range(5)] == [
        ["same", "undo"],
        ["reset", "same"],
        ["different"],
        ["different", "undo"],
        ["same", "undo"],
    ]
    assert rows[0]["time"] == "2001-09-09T01:46:40.000Z"


def test_marking_with_no_storage_and_no_name(here, computer):
    table = pairs([0, 2], [1, 3], **marked(("",), ("same", "Bo same")))
    write_review(here, content(table))
    profile = computer()
    profile.add_init_script("Object.defineProperty(window, 'localStorage', {get() {throw 0}})")
    page = opened(profile)
    page.keyboard.type("jsjujru")  # Two slips, which leave no trace.
    assert saved(page) == [] and verdicts(page) == ["", "same (Bo)"]
    page.keyboard.type("ns")
    expect(page.locator("#storage")).to_be_visible()
    (row,) = saved(page)
    assert row["mark"] == "same" and row["reviewer"].startswith("unnamed ")

    # The undo must not pass to her new name, under which she has no mark to withdraw.
    page.locator(".undo").first.click()
    page.fill("#reviewer", "Ann")
    assert columns(saved(page), "mark", "reviewer") == [
        (mark, row["reviewer"]) for mark in ("same", "undo")
    ]


def test_a_double_click_marks_and_a_refused_download_loses_nothing(here, computer):
    together = {"eyes_matched": 0, "matching_pairs": 0, "doubt": "neither eye matches alone"}
    write_review(here, content(pairs([0], [1], cluster=0, **together), gallery="Ann's gallery"))
    page = opened(computer(accept_downloads=False), reviewer="Ann Ł.")
    expect(page.locator("#apply")).to_be_in_viewport()
    assert page.inner_text(".pair").count("match") == 1  # in the doubt, and not as "no match"
    page.dblclick(".same")
    page.click(".same")
    assert verdicts(page) == ["same (Ann Ł.)"]
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.failure() and "Nothing unsaved" not in page.inner_text("#bar")
    command = ["gpuiris", "decide", "Ann's gallery", download.value.suggested_filename]
    assert shlex.split(page.inner_text("#sent code")) == command
    page.reload()
    assert verdicts(page) == ["same (Ann Ł.)"] and "Nothing unsaved" not in page.inner_text("#bar")


def test_namesakes_are_kept_apart_and_marks_outlast_the_pages(here, computer):
    def write(applications, **columns):
        table = pairs(["Lee"] * 3, ["Lee"] * 3, application_b=applications, **columns)
        write_review(here, content(table, command="admit"))

    write([1, 2, 3], evidence="=first", presented="mirrored", eyes_matched=1, other_unusable=True)
    page = opened(computer(), reviewer="Ann")
    shown = page.locator(".pair").nth(1).inner_text()
    assert all(words in shown for words in ("application 2", "presented mirrored", "unusable"))
    assert "no match" not in shown
    page.keyboard.type("sdd")

    write([1, 2, 4], evidence="second", **marked(("different", "Bo different"), ("",), ("",)))
    page.reload()
    assert verdicts(page) == ["", "disputed (Ann; Bo)", "different (Ann)"]
    assert "the evidence has changed" in page.locator(".verdict").last.inner_text()
    assert columns(saved(page), "application_a", "application_b", "mark", "evidence") == [
        ("", "1", "same", "=first"),
        ("", "2", "different", "=first"),
        ("", "3", "different", "=first"),
    ]


def test_held_applicants_are_listed_and_a_dry_run_takes_no_marks(here, computer):
    few = {name: SUMMARY[name] for name in ("time", "user", "threshold", "settings")}
    applicants = held(AWKWARD, candidate="Lee", advice=AWKWARD[5])
    write_review(here, content(held=[applicants], command="cases", summary=few | {"counts": {}}))
    page = opened(computer())
    assert "8 applicants are held" in page.inner_text("#counts")
    expect(page.locator("#nothing")).to_be_hidden()
    assert page.locator("#held td:first-child").all_inner_texts() == AWKWARD
    look_up(page, "007")
    cells = ["007", "4", "review", "Lee", "the name is taken", AWKWARD[5], SUMMARY["time"]]
    assert page.locator("#held td").all_inner_texts() == cells

    many, dry_run = held([f"h{n}" for n in range(5001)]), SUMMARY | {"dry_run": True}
    write_review(here, content(pairs([0], [1]), held=[many], command="admit", summary=dry_run))
    page.reload()
    page.keyboard.type("jsc")
    assert "cannot be applied" in page.inner_text("#apply") and verdicts(page) == [""]
    expect(page.locator("button:visible")).to_have_count(0)
    look_up(page, "h5000")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("#held td").first).to_have_text("h5000")


def test_the_first_page_counts_contradicted_pairs_as_their_page_does(here, computer):
    triangle = pairs([0, 0, 1], [1, 2, 2], cluster=1, score=0.3)
    others = pairs(range(3, 503), range(503, 1003), cluster=range(2, 502))
    write_review(here, content(triangle, others))
    profile = computer()
    first, page = opened(profile), opened(profile, "review/pairs-0001.html", "Ann")
    for keys, left in (("dss", 498), ("kd", 497)):
        page.keyboard.type(keys)
        expect(page.locator("#progress")).to_have_text(f"{left} of 500 pairs undecided.")
        expect(first.locator("#progress")).to_have_text(f"{left + 3} pairs undecided.")
    write_review(here, content(triangle, others))
    first.reload()
    expect(first.locator("#progress")).to_have_text("500 pairs undecided.")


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
    assert [row["mark"] for row in saved(page)[3:]][137:] == ["undo"] * 69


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
        here,
        content(pairs(range(80), range(100, 180), **marked(*[("same", "Bo same")] * 79, ("",)))),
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
    bo.keyboard.type("jrs")
    cleared = next(name for name in to_clear if name != disputed)
    bo.goto((here / "second/review.html").as_uri())
    look_up(bo, cleared)
    with bo.expect_navigation():
        bo.keyboard.press("Enter")
    expect(bo.locator(".verdict")).to_contain_text("different (")
    bo.keyboard.type("jr")
    saved(bo, "bo again.csv")
    gpuiris.decide("g", "bo again.csv")
    gpuiris.recluster("g", "second", "third")
    assert marks_in("third") == expected | {disputed: "same", cleared: ""}

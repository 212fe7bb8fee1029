"""`decide`: marks that the gallery keeps, from several reviewers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import part, people, write_marks

import gpuiris
from gpuiris.core.errors import InputError

pytestmark = pytest.mark.usefixtures("small_calibration")

ARRAYS = people(120, duplicates=0.2)


@pytest.fixture
def pairs(here):
    """The gallery's pairs of duplicates, and three subjects who match nobody."""
    gpuiris.enroll("g", ARRAYS)
    result = gpuiris.dedup("g", "run", threshold=0.3)
    found = list(zip(result.duplicates.subject_a, result.duplicates.subject_b, strict=True))
    return found, result.subjects.subject[result.subjects.decision == "unique"][:3].tolist()


def decide(*rows):
    return gpuiris.decide("g", write_marks("marks.csv", *rows))


def standing(**options):
    table = gpuiris.dedup("g", threshold=0.3, **options).duplicates
    return {(row["subject_a"], row["subject_b"]): (row["mark"], row["reviewer"]) for row in table}


def test_every_later_run_honours_the_marks(pairs):
    (cleared, confirmed, *_), (a, b, _) = pairs
    rows = [(*cleared, "different", "ana"), (*confirmed, "same", "ana"), (b, a, "same", "ben")]
    assert decide(*rows).taken == 3
    again = decide(*rows)
    assert (again.taken, again.known) == (0, 3)
    for marks in (standing(), standing(since="run"), standing(eyes="both", same_side=True)):
        assert cleared not in marks
        assert (marks[confirmed], marks[a, b]) == (("same", "ana"), ("same", "ben"))
    result = gpuiris.recluster("g", "run")
    (joined,) = [row for row in result.duplicates if row["subject_a"] == a]
    assert (joined["matching_pairs"], joined["eyes_matched"]) == (0, 0) and joined["score"] > 0.3
    decisions = {row["subject"]: row["decision"] for row in result.subjects}
    assert (decisions[cleared[1]], decisions[a]) == ("unique", "duplicate")


def test_reviewers_who_disagree_leave_a_pair_open(pairs):
    pair = pairs[0][0]
    decide((*pair, "different", "ana", "2027-01-01T10:00:00Z"))
    assert decide((*pair, "same", "ben", "2027-01-01T11:00:00Z", "look again")).disputed == [pair]
    assert standing()[pair] == ("disputed", "ana; ben")
    assert "review" in gpuiris.recluster("g", "run").subjects.decision
    # A file that was saved earlier does not overrule its reviewer's later mark.
    assert decide((*pair, "different", "ben", "2027-01-01T09:00:00Z")).disputed == [pair]
    assert not decide((*pair, "different", "ben")).disputed and pair not in standing()
    decide((*pair, "undo", "chief"))
    assert standing()[pair] == ("", "")
    files = [write_marks(f"{mark}.csv", (*pair, mark)) for mark in ("same", "different")]
    assert gpuiris.decide("g", *files).disputed == [pair]
    assert [mark["note"] for mark in gpuiris.show("g", pair[0])["marks"]][:2] == ["", "look again"]


def test_contradicted_marks_are_named(pairs, caplog):
    a, b, c = pairs[1]
    assert decide((a, b, "same"), (b, c, "same"), (a, c, "different")).contradicted == [(a, c)]
    assert gpuiris.recluster("g", "run").summary["contradicted"] == [[a, c]]
    assert f"{a!r} and {c!r} are marked different" in caplog.text


def test_a_removed_subjects_row_is_skipped_and_a_mistake_is_refused(pairs):
    first, second, *_ = pairs[0]
    for row, message in (
        (("nobody", first[0], "same"), "'nobody' is not in the gallery"),
        ((*first, "perhaps"), "a mark is one of"),
    ):
        with pytest.raises(InputError, match=message):
            decide((*second, "same"), row)
    assert gpuiris.info("g")["marks"] == 0
    gpuiris.remove("g", subject=first[0])
    result = decide((*first, "same"), (*second, "different"))
    assert result.taken == 1 and "line 2" in result.skipped[0] and second not in standing()


@pytest.mark.parametrize("where", ["gallery", "run"])
def test_marks_follow_a_renamed_subject_and_outlast_a_replacement(where, pairs):
    a, b = pairs[0][0]
    marks = write_marks("marks.csv", (a, b, "different"))
    if where == "gallery":
        gpuiris.decide("g", marks)
    gpuiris.recluster("g", "run", "marked", marks=marks if where == "run" else None)
    Path("fix.csv").write_text(f"id,subject\n{a}-L1,'=renamed\n{a}-R1,'=renamed\n")
    assert gpuiris.relabel("g", "fix.csv") == 2
    recaptured = part(people(120, duplicates=0.2, visit=1), ARRAYS["subjects"] == b)
    recaptured["ids"] = ARRAYS["ids"][ARRAYS["subjects"] == b]
    assert gpuiris.enroll("g", recaptured, replace=True).replaced == 2
    result = gpuiris.dedup("g", since="marked")
    assert (f"{a}-L1", f"{b}-L1") in set(zip(result.pairs.id_a, result.pairs.id_b, strict=True))
    assert "=renamed" not in result.duplicates.subject_a


@pytest.mark.parametrize("year", [2025, 2125])
def test_the_later_time_wins_in_any_order_of_rows_and_files(year, pairs):
    for pair, together in zip(pairs[0], (True, False), strict=False):
        later = (*pair, "same", "kim", f"{year}-03-04T11:00:00Z")
        earlier = (*pair, "different", "kim", f"{year}-03-04 09:00Z")
        for rows in [(later, earlier)] if together else [(later,), (earlier,)]:
            decide(*rows)
        assert standing()[pair] == ("same", "kim")
    with pytest.raises(InputError, match="'3/4/2025 9:00' cannot be read"):
        decide((*pair, "different", "kim", "3/4/2025 9:00"))


def test_an_undo_withdraws_only_its_reviewers_mark_and_a_reset_all(pairs):
    pair = pairs[0][0]
    decide((*pair, "same", "ana"), (*pair, "different", "ben"), (*pair, "undo", "ben"))
    assert standing()[pair] == ("same", "ana")
    decide((*pair, "reset", "ben"), (*pair, "unsure", "ben"))
    assert standing()[pair] == ("unsure", "ben")


def test_a_name_that_a_spreadsheet_has_changed_is_refused(here):
    names = ["007", "7", "0042", "482100007919", "1234567890123456789", "gone", "other"]
    gpuiris.enroll(
        "g", part(ARRAYS, slice(14)) | {"subjects": np.repeat(names, 2)}, same_subjects=True
    )
    gpuiris.remove("g", subject="gone")
    for name, record_id, message in (
        ("7", ARRAYS["ids"][0], "is of the subject '007'"),
        ("42", "", "but '0042' is"),
        ("4.821E+11", ARRAYS["ids"][6], "is of the subject '482100007919'"),
        ("4,821E+11", "", "rounded"),
        ("1234567890123450000", "", "rounded"),
    ):
        Path("m.csv").write_text(f"subject_a;id_a;subject_b;mark\n{name};{record_id};other;same\n")
        with pytest.raises(InputError, match=message):
            gpuiris.decide("g", "m.csv")


def test_a_mark_stays_with_the_person_when_records_change_hands(pairs):
    (a, b), unrelated = pairs[0][0], pairs[1][0]
    decide((a, b, "different"), (a, unrelated, "same"))
    # The subject's first record proves to be someone else's, and another person takes a name.
    Path("fix.csv").write_text(f"id,subject\n{a}-L1,split off\n")
    gpuiris.relabel("g", "fix.csv")
    assert (a, b) not in standing() and standing()[tuple(sorted([a, unrelated]))][0] == "same"
    gpuiris.remove("g", [f"{unrelated}-L1", f"{unrelated}-R1"])
    gpuiris.enroll("g", people(2, seed=9) | {"subjects": np.array([unrelated] * 2)})
    assert not any(unrelated in pair for pair in standing())
    # A person whose records were all removed by id is captured again.
    gpuiris.remove("g", [f"{b}-L1", f"{b}-R1"])
    gpuiris.enroll("g", part(ARRAYS, ARRAYS["subjects"] == b))
    assert (a, b) not in standing() and ("split off", b) in standing()

"""`admit`: one decision for each applicant."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, killed, part, people, rows_of, write_marks

import gpuiris
from gpuiris.core.errors import OutputError
from gpuiris.core.templates import Templates
from gpuiris.signals.mirrors import SYNTHETIC, mirrored

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SIZE = {"rows": 20, "columns": 256, "duplicates": 0}
ENROLLED = people(300, **SIZE)
AGAIN = people(300, visit=1, **SIZE)  # new captures of the same people
FRESH, FRESH_AGAIN = (people(40, seed=1, visit=visit, **SIZE) for visit in (0, 1))
LENS = people(1, seed=2, **SIZE)["codes"][0, 10:]
ENROLLED["codes"][200:202, 10:] = LENS


def eyes(arrays, person):
    return arrays["codes"][2 * person : 2 * person + 2], arrays["masks"][
        2 * person : 2 * person + 2
    ]


def upside_down(codes, masks):
    return np.roll(codes, 128, axis=-1), np.roll(masks, 128, axis=-1)


def in_mirror(codes, masks):
    return mirrored(Templates.pack(codes[::-1], masks[::-1]), SYNTHETIC).unpack()


def changed(captures, change):
    codes, masks = map(np.array, captures)
    change(codes, masks)
    return codes, masks


def batch(applicants):
    names = np.repeat(list(applicants), 2)
    codes, masks = map(np.concatenate, zip(*applicants.values(), strict=True))
    sides = np.resize(["L", "R"], len(names))
    ids = np.char.add(names, sides)
    return {"codes": codes, "masks": masks, "ids": ids, "subjects": names, "eyes": sides}


def _cover(codes, masks):
    masks[0, :, 30:] = False


def _blank(codes, masks):
    codes[1] = False


def _lens(codes, masks):
    codes[:, 10:] = LENS


ONE_EYE_TWICE = [
    np.stack([first[0], again[0]])
    for first, again in zip(eyes(FRESH, 5), eyes(FRESH_AGAIN, 5), strict=True)
]
CAST = {
    "honest": (eyes(FRESH, 0), "new", ""),
    "first": (eyes(FRESH, 1), "new", ""),
    "second": (eyes(FRESH_AGAIN, 1), "duplicate", "first"),
    "first upside down": (upside_down(*eyes(FRESH_AGAIN, 1)), "duplicate", "second"),
    "returning": (eyes(AGAIN, 3), "duplicate", "s0-000003"),
    "acrobat": (upside_down(*eyes(AGAIN, 4)), "duplicate", "s0-000004"),
    "mirror": (in_mirror(*eyes(AGAIN, 5)), "duplicate", "s0-000005"),
    "both tricks": (upside_down(*in_mirror(*eyes(AGAIN, 6))), "duplicate", "s0-000006"),
    "s0-000007": (eyes(AGAIN, 7), "duplicate", "s0-000007"),
    "s0-000008": (eyes(FRESH, 2), "review", ""),
    "lens": (changed(eyes(FRESH, 6), _lens), "review", "s0-000100"),
    "covered": (changed(eyes(FRESH, 3), _cover), "recapture", ""),
    "blank": (changed(eyes(FRESH, 4), _blank), "recapture", ""),
    "one eye twice": (ONE_EYE_TWICE, "recapture", ""),
}
BATCH = batch({name: captures for name, (captures, _, _) in CAST.items()})


@pytest.fixture(autouse=True)
def gallery(here):
    gpuiris.enroll("g", ENROLLED)


def subjects_added():
    return [name.decode() for name in gpuiris.Gallery("g").labels().subjects[300:]]


@pytest.mark.parametrize("method", ["exhaustive", "cascade"])
def test_each_applicant_gets_one_decision_and_only_the_new_are_enrolled(method):
    result = gpuiris.admit("g", BATCH, output="night", method=method)
    rows = {row["subject"]: row for row in rows_of("night/decisions.csv")}
    assert list(rows["honest"]) == ["subject", "decision", "candidate", "score", "reason"]
    assert {name: (row["decision"], row["candidate"]) for name, row in rows.items()} == {
        name: (decision, candidate) for name, (_, decision, candidate) in CAST.items()
    }
    assert all(bool(row["reason"]) == (row["decision"] != "new") for row in rows.values())
    assert rows["acrobat"]["reason"] == "both eyes match, presented upside down"
    assert rows["mirror"]["reason"].endswith("presented mirrored")
    assert "blank code" in rows["blank"]["reason"]
    assert subjects_added() == ["honest", "honest", "first", "first"]
    assert result.doubtful.subject_b.tolist() == ["lens"] and len(result.summary["searched"]) == 4
    assert "lens" in Path("night/review.html").read_text(encoding="utf-8")
    assert gpuiris.dedup("g", method=method).summary["threshold"] == result.summary["threshold"]


def test_a_dry_run_changes_nothing_and_a_repeat_enrols_nobody_twice():
    def stored():
        return {path: data for path, data in contents("g").items() if len(path.parts) == 2}

    before = stored()
    dry = list(gpuiris.admit("g", BATCH, output="night", dry_run=True).decisions)
    assert stored() == before
    for _ in range(2):
        assert repr(list(gpuiris.admit("g", BATCH, output="night").decisions)) == repr(dry)
        assert len(subjects_added()) == 4
    with pytest.raises(OutputError, match="results of other input"):
        gpuiris.admit("g", part(FRESH, [0, 1]), output="night")
    assert [entry["command"] for entry in gpuiris.log("g")] == ["enroll", "admit"]


def test_records_without_labels_are_not_enrolled_twice_either():
    bare = {name: BATCH[name][:10] for name in ("codes", "masks")}
    first, second = (gpuiris.admit("g", bare).decisions for _ in range(2))
    assert repr(list(first)) == repr(list(second)) and len(subjects_added()) == 4
    later = gpuiris.admit("g", {name: FRESH[name][20:30] for name in ("codes", "masks")})
    assert set(later.decisions.decision) == {"new"}


def test_a_killed_admission_is_repeated_to_the_same_end():
    shutil.copytree("g", "whole")
    gpuiris.admit("whole", BATCH, output="whole-night")
    gpuiris.admit("g", BATCH, dry_run=True)  # so that the calibration is not redone each time
    shutil.copytree("g", "before")
    sizes = set()
    for moment in range(0, 10_000, 37):
        shutil.rmtree("g")
        shutil.rmtree("night", ignore_errors=True)
        shutil.copytree("before", "g")
        if not killed(lambda: gpuiris.admit("g", BATCH, output="night"), moment):
            break
        sizes.add(len(subjects_added()))
        gpuiris.admit("g", BATCH, output="night")
        assert rows_of("night/decisions.csv") == rows_of("whole-night/decisions.csv")
        assert len(subjects_added()) == 4 and not Path("night/checkpoint/scratch").exists()
    assert sizes == {0, 4}


def test_a_reviewers_marks_settle_an_applicant():
    gpuiris.admit("g", BATCH, output="night")
    marks = write_marks(
        "m.csv",
        ("s0-000100", "lens", "different"),
        ("s0-000004", "acrobat", "different"),
        ("s0-000003", "returning", "unsure"),
    )
    result = gpuiris.decide("g", marks)
    assert (result.taken, result.enrolled) == (3, ["acrobat"])
    assert subjects_added()[4:] == ["acrobat", "acrobat"]
    decisions = gpuiris.admit("g", BATCH, output="night").decisions
    decided = dict(zip(decisions.subject, decisions.decision, strict=True))
    assert [decided[name] for name in ("acrobat", "returning", "first", "lens")] == [
        *("new", "review", "new", "recapture")
    ]
    assert len(subjects_added()) == 6


def test_an_empty_night_and_an_unknown_mirror():
    Path("incoming").mkdir()
    assert not len(gpuiris.admit("g", "incoming", output="night").decisions)
    assert rows_of("night/decisions.csv") == [] and len(gpuiris.log("g")) == 1
    searched = gpuiris.admit("g", part(FRESH, [0]), encoder="theirs").summary["searched"]
    assert searched == ["upright", "upside down"]

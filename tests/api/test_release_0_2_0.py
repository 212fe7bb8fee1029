"""A gallery and runs that release 0.2.0 (5ee1899) wrote open whole, and can be built on.

The fixture holds the synthetic people of `applicants.py`, without its pages. `twin`, `again` and
`thrice` are second enrolments of P1, P2 and P3. `night` is the admission of `NIGHT`. The gallery's
marks clear twin and EVE, confirm DAN, and undo a mark on `again`. The run `marked` clears thrice,
who has since become `renamed`.
"""

import shutil
from pathlib import Path

import pytest
from applicants import admit, application
from helpers import contents, killed, rows_of, write_marks

import gpuiris

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.usefixtures("small_calibration"),
]

FIXTURE = Path(__file__).with_name("format-2")
NIGHT = [
    application("ANN", 51),
    application("CAT", 50, 5),
    application("DAN", 6),
    application("EVE", 52, 7),
    application("FAY", 53, 8),
]


@pytest.fixture(autouse=True)
def released(here):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)


def accused(result):
    return result.duplicates.subject_b.tolist()


def awaiting(gallery="gallery"):
    return {row["subject"]: row["candidate"] for row in gpuiris.cases(gallery).cases}


def test_it_is_read_as_it_is():
    manifest = Path("gallery/manifest.json").read_bytes()
    described = gpuiris.info("gallery", verify=True)
    assert [described[name] for name in ("format", "templates", "marks", "held")] == [2, 88, 5, 4]
    assert awaiting() == {"CAT": "P5", "DAN": "P6", "EVE": "", "FAY": "P8"}
    assert accused(gpuiris.dedup("gallery", threshold=0.33)) == ["again", "renamed"]
    assert accused(gpuiris.dedup("gallery", since="marked")) == ["again"]
    assert accused(gpuiris.dedup("gallery", "marked", resume=True)) == ["again"]
    shown = gpuiris.show("gallery", "DAN", run="night")
    assert (shown["marks"][0]["other"], shown["run"]["decision"]["candidate"]) == ("P6", "P6")
    assert Path("gallery/manifest.json").read_bytes() == manifest


def test_applicants_who_await_a_mark_are_settled_by_repeating_their_batch():
    marks = write_marks("marks.csv", ("P5", "CAT", "different"))
    assert gpuiris.decide("gallery", marks).taken == 1
    for _ in range(2):
        assert admit(*NIGHT, gallery="gallery", output="night") == {
            **dict.fromkeys(("ANN", "CAT", "EVE"), ("new", "")),
            **{"DAN": ("duplicate", "P6"), "FAY": ("duplicate", "P8")},
        }
    assert gpuiris.info("gallery", verify=True)["templates"] == 92 and list(awaiting()) == ["FAY"]


def test_a_namesake_does_not_inherit_their_marks():
    assert admit(application("DAN", 54), gallery="gallery") == {"DAN": ("new", "")}


def test_an_applicant_is_erased_from_the_gallery_and_the_night():
    gpuiris.remove("gallery", subject="DAN", scrub="night")
    assert b"DAN" not in b"".join((contents("gallery") | contents("night")).values())
    assert [row["subject"] for row in rows_of("night/decisions.csv")] == [
        "ANN",
        "CAT",
        "EVE",
        "FAY",
    ]
    assert awaiting() == {"CAT": "P5", "EVE": "", "FAY": "P8"}


def test_a_late_scrub_finds_a_renamed_person_in_a_run_and_a_night():
    Path("fix.csv").write_text("id,subject\nANN-51-1-L,BEA\nANN-51-1-R,BEA\n")
    gpuiris.relabel("gallery", "fix.csv")
    gpuiris.remove("gallery", subject=["BEA", "renamed"])
    gpuiris.remove("gallery", subject="P5", scrub=["night", "marked"])
    left = b"".join((contents("marked") | contents("night")).values())
    assert b"ANN-" not in left and b"thrice" not in left and b"P5-" not in left
    decisions = {row["subject"]: row["candidate"] for row in rows_of("night/decisions.csv")}
    assert decisions == {"CAT": "[erased]", "DAN": "P6", "EVE": "P7", "FAY": "P8"}


def test_the_first_change_is_safe_from_a_kill():
    Path("fix.csv").write_text("id,subject\ntwin-1-1-L,other\ntwin-1-1-R,other\n")
    before, formats = awaiting(), set()
    for moment in range(0, 1000, 7):
        shutil.rmtree("g", ignore_errors=True)
        shutil.copytree("gallery", "g")
        was_killed = killed(lambda: gpuiris.relabel("g", "fix.csv"), moment)
        formats.add(gpuiris.info("g", verify=True)["format"])
        assert awaiting("g") == before and gpuiris.info("g")["marks"] == 5
        if not was_killed:
            break
    assert formats == {2, 3}
    assert accused(gpuiris.dedup("g", threshold=0.33)) == ["again", "renamed"]

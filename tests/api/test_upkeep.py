"""Corrections, merges and erasure."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, part, people, rows_of, tables, write_marks

import gpuiris
from gpuiris.core.errors import InputError

pytestmark = pytest.mark.usefixtures("small_calibration")

ARRAYS = people(200, captures=2, duplicates=0.2)
AGAIN = people(200, captures=2, duplicates=0.2, visit=1)


@pytest.fixture(autouse=True)
def gallery(here, monkeypatch):
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 64)
    gpuiris.enroll("g", ARRAYS)


def labels(path="g"):
    stored = gpuiris.Gallery(path).labels()
    rows = zip(stored.ids.tolist(), stored.subjects.tolist(), stored.eyes.tolist(), strict=True)
    return {name.decode(): (subject.decode(), eye) for name, subject, eye in rows if name}


def test_relabelling_is_all_or_nothing_and_reaches_nightly_runs():
    found = gpuiris.dedup("g", "0", threshold=0.3).duplicates
    a, b = found.subject_a[0], found.subject_b[0]
    lines = [f"{name},{a}," for name in ARRAYS["ids"][ARRAYS["subjects"] == b]] + [
        "s0-000049-L1,,R"
    ]
    before = labels()
    Path("fix.csv").write_text("\n".join(["id,subject,eye", *lines, "nobody,x,"]))
    with pytest.raises(InputError, match="no record 'nobody'"):
        gpuiris.relabel("g", "fix.csv")
    assert labels() == before
    Path("fix.csv").write_text("\n".join(["id,subject,eye", *lines]))
    assert [gpuiris.relabel("g", "fix.csv") for _ in range(2)] == [5, 0]
    assert labels()[f"{b}-L1"] == (a, 1) and labels()["s0-000049-L1"][1] == 2
    nightly = gpuiris.dedup("g", "1", since="0")
    gpuiris.dedup("g", "fresh", threshold=0.3)
    assert tables("1") == tables("fresh") and b not in nightly.subjects.subject
    assert f"from subject {b!r}" in gpuiris.show("g", a)["history"][1]["events"][0]


def test_a_replacement_keeps_the_labels_and_erases_the_old_capture():
    gpuiris.dedup("g", "0", threshold=0.3)
    bare = {name: people(3, seed=5)[name] for name in ("codes", "masks")}
    bare["ids"] = np.array([ARRAYS["ids"][199], "newcomer", ARRAYS["ids"][0]])
    before = labels()
    with pytest.raises(InputError, match="pass --replace"):
        gpuiris.enroll("g", bare)
    result = gpuiris.enroll("g", bare, replace=True, same_subjects=True)
    assert (result.enrolled, result.replaced, result.templates) == (3, 2, 201)
    assert labels() == before | {"newcomer": ("", 0)}
    assert np.packbits(ARRAYS["codes"][0]).tobytes() not in b"".join(contents("g").values())
    gpuiris.dedup("g", "1", since="0")
    gpuiris.dedup("g", "fresh", threshold=0.3)
    assert tables("1") == tables("fresh") and len(rows_of("1/conflicts.csv")) >= 4


def test_regions_are_merged_only_when_their_names_are_settled():
    south = people(100, seed=1) | {"subjects": np.repeat([f"s0-{n:06}" for n in range(18, 68)], 2)}
    gpuiris.enroll("south", south)
    before = labels()
    for inputs, message in ((["south"], "32 of its subjects"), ([south], "have other eyes in")):
        with pytest.raises(InputError, match=message):
            gpuiris.enroll("g", *inputs)
    for inputs in (["g", "south"], [ARRAYS, south]):
        with pytest.raises(InputError, match="--prefix"):
            gpuiris.enroll("national", *inputs)
    assert labels() == before and not Path("national").exists()
    assert gpuiris.enroll("national", "g", "south", same_subjects=True).templates == 300
    gpuiris.enroll("g", "south", prefix="south/")
    assert labels()["south/s1-000000-L1"] == ("south/s0-000018", 1)
    assert gpuiris.enroll("g", AGAIN).enrolled == 200  # more captures of the same people


def test_an_erased_person_leaves_no_byte_in_the_gallery_or_the_results():
    first = gpuiris.dedup("g", "full", threshold=0.3, parquet=True).duplicates
    person, partner, other = first.subject_b[0], first.subject_a[0], first.subject_a[1]
    captures = part(AGAIN, ARRAYS["subjects"] == person)
    np.savez(f"{person}.npz", **captures)
    gpuiris.enroll("g", f"{person}.npz")
    rows = [(partner, person, "same"), (other, partner, "different", "ana", "", f"not {person}!")]
    gpuiris.decide("g", write_marks("marks.csv", *rows))
    gpuiris.recluster("g", "full", "marked", marks="marks.csv")
    shutil.copy("marks.csv", "marked")
    shutil.copytree("marked", "forgotten")
    applicant = captures | {"ids": np.arange(4), "subjects": np.array(["impostor"] * 4)}
    gpuiris.admit("g", applicant, output="night", threshold=0.3)
    Path("hits").mkdir()
    for name in ("h.csv", "h.parquet"):
        gpuiris.identify("g", AGAIN, output=f"hits/{name}", top=2, threshold=0.3)
    hits = rows_of("hits/h.csv")
    results = ["full", "marked", "night", "hits/h.csv", "hits/h.parquet"]

    def traces(folder):
        return [path for path, data in contents(folder).items() if person.encode() in data]

    assert all(traces(folder) for folder in ("g", "full", "marked", "night", "hits"))
    with pytest.raises(InputError, match="not a run's folder"):
        gpuiris.remove("g", subject=person, scrub=["full", "hits"])
    assert gpuiris.remove("g", subject=person, scrub=results) == 8
    gpuiris.dedup("g", "later", since="forgotten")
    assert gpuiris.remove("g", subject=person, scrub="forgotten") == 0
    for folder in ("g", "full", "marked", "night", "hits", "forgotten", "later"):
        assert not traces(folder)
    assert gpuiris.recluster("g", "later").summary["marks"] == 1
    gpuiris.dedup("g", "fresh", threshold=0.3)
    assert tables("full") == tables("fresh") and Path("full/pairs.parquet").exists()
    assert rows_of("hits/h.csv") == [row for row in hits if person not in "".join(row.values())]
    assert rows_of("night/decisions.csv")[0]["decision"] == "duplicate"
    assert [row["note"] for row in rows_of("marked/marks.csv")] == ["not [erased]!"]
    assert gpuiris.log("g")[-1]["counts"] == {"removed": 8, "people": 1}


def test_verify():
    captures = part(AGAIN, slice(4))
    assert gpuiris.verify("g", "s0-000000", captures)
    assert gpuiris.verify("g", "s0-000001", captures).status == "no_match"
    captures["masks"] = captures["masks"] & (np.arange(128) < 20)
    assert gpuiris.verify("g", "s0-000001", captures, allow_mismatch=True).status == "inconclusive"
    with pytest.raises(InputError, match="several subjects"):
        gpuiris.verify("g", "s0-000000", part(AGAIN, slice(8)))
    with pytest.raises(InputError, match="no subject 'nobody'"):
        gpuiris.verify("g", "nobody", captures)

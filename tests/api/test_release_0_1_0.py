"""A gallery and runs that release 0.1.0 (bb42a38) wrote open whole, and can be built on.

The fixture holds synthetic templates: `synth(count=240, captures=2, duplicates=0.2, rows=16,
columns=128, rotation=4)`. Record 9 was removed after `backup` was copied, and before the runs.
`marked` clears its last pair of duplicates and joins s0-000001 with s0-000002.
`cascade` is a run by that method, and `unfinished` one that was stopped half way.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, killed, people, rows_of

import gpuiris
from gpuiris.core.errors import GalleryError, OutputError

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.usefixtures("small_calibration"),
]

FIXTURE = Path(__file__).with_name("format-1")
TABLES = ("pairs", "duplicates", "clusters", "conflicts", "status")
MORE = people(10, seed=1)


@pytest.fixture(autouse=True)
def released(here):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)


def assert_holds_the_rows_of(new_run, old_run):
    """Later releases add columns, and list the pairs that only a mark joins."""
    for name in TABLES:
        old, new = rows_of(f"{old_run}/{name}.csv"), rows_of(f"{new_run}/{name}.csv")
        new = [row for row in new if row.get("matching_pairs") != "0"]
        assert len(new) == len(old), name
        assert all(was.items() <= now.items() for was, now in zip(old, new, strict=True)), name


def accused(result):
    return set(zip(result.duplicates.subject_a, result.duplicates.subject_b, strict=True))


def test_the_gallery_and_its_runs_open_whole():
    assert gpuiris.info("gallery", verify=True)["templates"] == 239
    for run in ("marked", "cascade"):
        gpuiris.recluster("gallery", run, f"{run}-again")
        assert_holds_the_rows_of(f"{run}-again", FIXTURE / run)
        gpuiris.dedup("gallery", run, resume=True)
        assert_holds_the_rows_of(run, FIXTURE / run)
    gpuiris.dedup("gallery", "unfinished", resume=True)
    assert_holds_the_rows_of("unfinished", FIXTURE / "cascade")


def test_marks_last_through_changes_and_nightly_runs():
    last = rows_of("cascade/duplicates.csv")[-1]
    cleared = last["subject_a"], last["subject_b"]
    gpuiris.enroll("gallery", MORE)
    gpuiris.remove("gallery", [f"{cleared[0]}-L1", "s0-000001-L1"])  # the records that were marked
    gpuiris.dedup("gallery", "monday", since="marked")
    tuesday = gpuiris.dedup("gallery", since="monday")
    unmarked = gpuiris.dedup("gallery", since="cascade")
    assert cleared in accused(unmarked) - accused(tuesday)
    assert {"s0-000001", "s0-000002"} <= set(tuesday.clusters.subject)
    assert list(tuesday.pairs) == list(unmarked.pairs) and len(tuesday.status) == 247


def test_its_runs_are_scrubbed():
    runs = ["marked", "unfinished"]
    assert gpuiris.remove("gallery", subject="s0-000021", scrub=runs) == 4
    assert b"s0-000021" not in b"".join(contents("marked").values())
    assert {"s0-000001", "s0-000002"} <= {row["subject"] for row in rows_of("marked/clusters.csv")}


def test_a_users_file_with_the_name_of_a_newer_table_is_kept():
    Path("marked/subjects.csv").write_text("mine")
    with pytest.raises(OutputError, match="Move it"):
        gpuiris.dedup("gallery", "marked", overwrite=True)
    assert Path("marked/subjects.csv").read_text() == "mine"


def test_a_stored_missing_value_is_no_subject(monkeypatch):
    monkeypatch.setattr("gpuiris.core.missing._MISSING", {"s0-000001"})
    monkeypatch.setattr("gpuiris.core.missing._FIRST_BYTES", list(b"s"))
    for _ in range(2):  # as format 1 stored it, and after its segment has been written again
        assert gpuiris.Gallery("gallery").labels(np.arange(4, 8)).subjects.tolist() == [b""] * 4
        gpuiris.enroll("gallery", MORE["codes"], allow_mismatch=True)


def test_a_record_that_the_run_never_saw_is_searched_when_it_returns():
    fresh = gpuiris.dedup("backup", threshold=0.3)
    assert list(gpuiris.dedup("backup", since="marked").pairs) == list(fresh.pairs)
    assert len(fresh.pairs) > len(rows_of("marked/pairs.csv"))


def test_the_first_change_is_safe_from_a_kill():
    formats = set()
    for moment in range(0, 1000, 3):
        shutil.rmtree("g", ignore_errors=True)
        shutil.copytree("gallery", "g")
        if not killed(lambda: gpuiris.enroll("g", MORE), moment):
            break
        described = gpuiris.info("g", verify=True)
        formats.add((described["format"], described["templates"]))
    assert formats == {(1, 239), (3, 249)}


@pytest.mark.parametrize("copied", ["manifest.json", "segment-*"])
def test_repair_of_files_from_before_and_after_a_removal(copied):
    shutil.copy(next(Path("backup").glob(copied)), "gallery")
    with pytest.raises(GalleryError, match="gpuiris repair"):
        gpuiris.info("gallery")
    assert gpuiris.repair("gallery").templates == 239
    assert np.array_equal(gpuiris.Gallery("gallery").removed(), [9])
    gpuiris.recluster("gallery", "marked", "again")
    assert_holds_the_rows_of("again", "marked")

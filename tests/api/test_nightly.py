"""Runs that resume or build on others, while records come and go."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import cli, part, people, tables, write_marks

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.search.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("small_calibration")

ARRAYS = people(400, captures=2, duplicates=0.2)


@pytest.fixture
def full(here, small_segments, monkeypatch):
    monkeypatch.setattr("gpuiris.search.checkpoint.SAVE_SECONDS", 0)
    gpuiris.enroll("g", ARRAYS)
    shutil.copytree("g", "backup")
    return gpuiris.dedup("g", "full", threshold=0.3)


def records_of(subject):
    return ARRAYS["ids"][ARRAYS["subjects"] == subject]


def restore():
    shutil.rmtree("g")
    shutil.copytree("backup", "g")


def subject_pairs(result):
    return list(zip(result.duplicates.subject_a, result.duplicates.subject_b, strict=True))


@pytest.mark.parametrize("between", [{}, {"since": "full"}], ids=["a full run", "a nightly run"])
def test_records_that_a_backup_brings_back_are_searched(between, full):
    gpuiris.remove("g", [*records_of(full.duplicates.subject_b[0]), ARRAYS["ids"][0]])
    gpuiris.dedup("g", "without", threshold=0.3, **between)
    restore()
    gpuiris.dedup("g", "nightly", since="without")
    gpuiris.recluster("g", "without", "again")
    assert tables("without") != tables("full")
    gpuiris.dedup("g", "without", resume=True)
    assert tables("nightly") == tables("again") == tables("without") == tables("full")


@pytest.mark.parametrize("verb", ["dedup", "identify"])
def test_a_removal_that_is_undone_in_the_middle_of_a_run(verb, full, monkeypatch):
    def search(output, **options):
        if verb == "dedup":
            return gpuiris.dedup("g", output, threshold=0.3, **options).pairs
        return gpuiris.identify("g", ARRAYS, output=f"{output}.csv", threshold=0.3, **options).hits

    def stop_after(probes):
        def add(checkpoint, stop, *rest):
            if stop > probes:
                raise KeyboardInterrupt
            original(checkpoint, stop, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(Checkpoint, "add", add)
            with pytest.raises(KeyboardInterrupt):
                search("run", resume=True)

    original, expected = Checkpoint.add, list(search("whole"))
    stop_after(64)
    gpuiris.remove("g", ARRAYS["ids"][[100, 200]])
    stop_after(256)
    restore()
    assert list(search("run", resume=True)) == expected


def test_the_pairs_of_removed_records_leave_the_checkpoints(full):
    def numbers_in(run):
        files = [h5py.File(path) for path in Path(run, "checkpoint").glob("part-*.h5")]
        return set(np.concatenate([file[end][:] for file in files for end in ("probe", "gallery")]))

    assert {0, 1} <= numbers_in("full")
    gpuiris.remove("g", ARRAYS["ids"][:2])
    gpuiris.dedup("g", "next", since="full")
    gpuiris.dedup("g", "full", resume=True)
    assert numbers_in("next") == numbers_in("full") and not {0, 1} & numbers_in("next")


def test_marks_outlast_the_removal_and_recapture_of_records(full):
    a, b = cleared = subject_pairs(full)[0]
    loners = sorted(set(ARRAYS["subjects"]) - set(full.clusters.subject))[:2]
    marks = [write_marks("a.csv", (*cleared, "different")), write_marks("b.csv", (*loners, "same"))]
    cli("recluster", "g", "full", "-o", "0", "--marks", marks[0], "--marks", marks[1])
    gpuiris.remove("g", [records_of(a)[0], records_of(loners[0])[0], *records_of(b)])
    gpuiris.dedup("g", "1", since="0")
    gpuiris.enroll("g", part(ARRAYS, ARRAYS["subjects"] == b))
    result = gpuiris.dedup("g", since="1")
    assert {cleared, cleared[::-1]} & set(subject_pairs(gpuiris.dedup("g", threshold=0.3)))
    assert not {cleared, cleared[::-1]} & set(subject_pairs(result))
    assert set(loners) <= set(result.clusters.subject)


@pytest.mark.parametrize("change", [{"eyes": "both"}, {"same_side": True}, {"since": "other"}])
def test_a_resumed_run_refuses_another_rule(change, full):
    shutil.copytree("full", "other")
    with pytest.raises(InputError, match=f"was started with {next(iter(change))}"):
        gpuiris.dedup("g", "full", resume=True, **change)
    assert gpuiris.dedup("g", "full", resume=True, eyes="together").summary["eyes"] == "together"


def test_the_misses_of_an_earlier_method_are_still_reported(here):
    gpuiris.enroll("g", people(400, captures=2, hard=True, rows=20, columns=256))
    misses = gpuiris.dedup("g", "0", method="bloom").summary["estimated_misses"]
    gpuiris.dedup("g", "1", since="0", method="exhaustive")
    later = gpuiris.dedup("g", since="1").summary
    assert later["method"] == "exhaustive" and misses["rate"] > 0
    assert later["estimated_misses"] == misses | {"inherited_from": "bloom"}


def test_an_inherited_method_takes_new_options(full):
    gpuiris.dedup("g", "0", method="cascade", threshold=0.3)
    assert gpuiris.dedup("g", since="0", recall=0.99).summary["settings"]["recall"] == 0.99

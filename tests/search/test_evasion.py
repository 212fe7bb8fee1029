"""`dedup --evasion`: the presentations that `admit` searches."""

import shutil

import numpy as np
import pytest
from helpers import part, people, rows_of, tables

import gpuiris
from gpuiris.core.templates import Templates
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.signals.mirrors import SYNTHETIC, mirrored

pytestmark = pytest.mark.usefixtures("small_calibration")

SIZE = {"rows": 20, "columns": 256, "duplicates": 0}
FIRST, AGAIN = (people(100, visit=visit, **SIZE) for visit in (0, 1))


def presented(person, mirror, shift):
    captures = part(AGAIN, slice(2 * person, 2 * person + 2))
    templates = Templates.pack(captures["codes"], captures["masks"])
    codes, masks = (mirrored(templates, SYNTHETIC) if mirror else templates).rotated(shift).unpack()
    names = np.array([f"evader {person}"] * 2)
    return captures | {"codes": codes, "masks": masks, "subjects": names}


def found(result):
    rows = result.subjects.where(result.subjects.decision != "unique")
    return {row["subject"]: row["reason"] for row in rows if row["subject"].startswith("evader")}


def test_turned_and_mirrored_eyes_are_found_in_full_and_nightly_runs(here):
    gpuiris.enroll("g", FIRST)
    gpuiris.enroll("g", presented(3, False, 128), presented(4, True, 0), allow_mismatch=True)
    assert not found(gpuiris.dedup("g", "plain"))
    result = gpuiris.dedup("g", "full", since="plain", evasion=True)
    assert found(result) == {
        "evader 3": "both eyes match, presented upside down",
        "evader 4": "both eyes match, presented mirrored",
    }
    assert [row["presented"] for row in rows_of("full/pairs.csv")][::2] == [
        "upside down",
        "mirrored",
    ]
    assert np.abs(result.pairs.shift).max() <= 16

    gpuiris.enroll("g", presented(5, True, 128), allow_mismatch=True)
    shutil.copytree("g", "backup")
    gpuiris.remove("g", subject="evader 3")
    assert list(found(gpuiris.dedup("g", "night", since="full"))) == ["evader 4", "evader 5"]
    threshold = gpuiris.dedup("backup", "restored", since="night").summary["threshold"]
    fresh = gpuiris.dedup("backup", "fresh", evasion=True, threshold=threshold)
    assert len(found(fresh)) == 3 and tables("restored") == tables("fresh")


def test_a_record_is_presented_to_no_later_segment(here, small_segments, monkeypatch):
    met, queue = [], Exhaustive.queue

    def noting(method, batch, blocks):
        if not batch.enrolled:
            met.append(int(batch.rows_met(blocks).max()))
        return queue(method, batch, blocks)

    gpuiris.enroll("g", FIRST, presented(3, False, 128), allow_mismatch=True)
    gpuiris.enroll("g", people(200, seed=1, **SIZE), presented(4, True, 0), allow_mismatch=True)
    gpuiris.dedup("g", "plain")
    monkeypatch.setattr("gpuiris.search.evasion.RECORDS_AT_ONCE", 256)
    monkeypatch.setattr(Exhaustive, "queue", noting)
    assert list(found(gpuiris.dedup("g", since="plain", evasion=True))) == ["evader 3", "evader 4"]
    assert set(met) == {256, 304}


def test_a_runs_tables_outlast_its_folder(here):
    gpuiris.enroll("g", FIRST, AGAIN)
    first = gpuiris.dedup("g", "run")
    assert not len(gpuiris.dedup("g", "run", overwrite=True, threshold=0.01).pairs)
    assert len(first.pairs) == first.summary["counts"]["pairs"] > 90

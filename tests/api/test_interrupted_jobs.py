"""A whole job is killed, or fills the disk, and is run again. It ends as an undisturbed one."""

import errno
import itertools
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from applicants import application, together
from conftest import shrink_calibration
from helpers import contents, killed, write_marks
from holdings import holdings

import gpuiris

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SEARCH = "threshold = 0.33, allow_mismatch = true"
JOB = f"""
gallery = "g"
step = [
  {{command = "enroll", inputs = "population.npz"}},
  {{command = "admit", inputs = "night.npz", output = "night", {SEARCH}}},
  {{command = "decide", marks = "marks.csv"}},
  {{command = "relabel", table = "fix.csv"}},
  {{command = "dedup", output = "run", threshold = 0.33, evasion = true}},
  {{command = "identify", probes = "visitor.npz", output = "hits.csv", {SEARCH}}},
  {{command = "cases", output = "open"}},
  {{command = "remove", subject = ["GONE", "DAN"], scrub = "run", scrub_all = true}},
  {{command = "remove", application = 4}},
  {{command = "export", output = "copy.npz"}},
  {{command = "index", method = "bloom", threshold = 0.33, options = {{height = 4}}}},
]
"""


def _write_inputs(folder):
    folder.mkdir()
    population = [application(f"P{n}", n, visit=0) for n in range(20)]
    population += [application("GONE", 1), application("TWIN", 2)]
    night = [("ANN", 50), ("CAT", 51, 5), ("DAN", 6), ("EVE", 7), ("FAY", 8)]
    np.savez(folder / "population.npz", **together(*population))
    np.savez(folder / "night.npz", **together(*itertools.starmap(application, night)))
    np.savez(folder / "visitor.npz", **application("visitor", 1, visit=2))
    write_marks(folder / "marks.csv", ("P5", "CAT", "different"), ("P6", "DAN", "same"))
    (folder / "fix.csv").write_text("id,subject\nP3-3-0-L,P3a\nP3-3-0-R,P3a\n")
    (folder / "job.toml").write_text(JOB)


def run():
    gpuiris.run("work/job.toml")


def start_afresh():
    shutil.rmtree("work", ignore_errors=True)
    shutil.copytree("inputs", "work")


def outcome():
    """Every file's name, and what the gallery, the tables and the export hold. Without times, and
    without the caches and the checkpoint's parts, which depend on when they were made."""
    files = contents("work")
    made = [path for path in files if not Path("inputs", path.name).exists()]
    tables = {
        path: re.sub(rb"\d{4}-\d\d-\d\dT[\d:+]+", b"", files[path])
        for path in made
        if path.suffix == ".csv"
    }
    names = (re.sub(r"[0-9a-f]{32}", "", str(path)) for path in made)
    return {
        "files": sorted(name for name in names if not re.search(r"/index/\w|/part-", name)),
        "tables": tables,
        "naming the erased": [path for path in made if re.search(b"GONE|DAN-6", files[path])],
        "gallery": holdings("work/g"),
        "log": [(entry["command"], entry["counts"]) for entry in gpuiris.log("work/g")],
        "export": {name: each.tolist() for name, each in np.load("work/copy.npz").items()},
    }


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("job"))
        shrink_calibration(patch)
        _write_inputs(Path("inputs"))
        start_afresh()
        run()
        expected = outcome()
        assert not expected["naming the erased"] and len(expected["gallery"]["held"]) == 2
        yield expected


def run_until_the_disk_is_full(moment):
    """No data reaches the disk from the `moment`-th sync on. False if the job got through."""
    syncs, sync = itertools.count(), os.fsync

    def failing(descriptor):
        if next(syncs) >= moment:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        try:
            run()
        except (OSError, gpuiris.GpuirisError) as error:
            assert "No space left" in str(error)  # noqa: PT017
            return True
    return False


FAULTS = {"kill": lambda moment: killed(run, moment), "full disk": run_until_the_disk_is_full}


@pytest.mark.parametrize(("fault", "stride"), [("kill", 32), ("full disk", 5)])
def test_a_job_that_is_stopped_again_and_again_ends_the_same(fault, stride, undisturbed):
    """Each attempt starts from what the last one left, and is stopped a little later."""
    start_afresh()
    stops = list(itertools.takewhile(FAULTS[fault], itertools.count(stride, stride)))
    assert len(stops) > 8 and outcome() == undisturbed

"""What a gallery keeps that cannot be rebuilt: settings, thresholds and a job's progress."""

import errno
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import contents, people

import gpuiris
from gpuiris.core.scores import Scoring
from gpuiris.gallery.store import Store
from gpuiris.search.threshold import last_run_threshold

pytestmark = pytest.mark.usefixtures("small_calibration", "here")


def height(gallery="g"):
    found = gpuiris.identify(gallery, people(2), method="bloom", threshold=0.3)
    return found.summary["method_settings"]["height"]


def test_deleting_the_indexes_resets_nothing():
    gpuiris.enroll("g", people(200))
    gpuiris.index("g", "bloom", options={"height": 5})
    threshold = gpuiris.dedup("g").summary["threshold"]
    gallery = gpuiris.Gallery("g")
    scoring = Scoring(gallery.geometry)
    calibration = gallery.retained("threshold", asdict(scoring))
    shutil.rmtree("g/index")
    assert calibration and gallery.retained("threshold", asdict(scoring)) == calibration
    assert height() == 5 and last_run_threshold(gallery, scoring) == threshold


def test_state_that_release_0_2_0_kept_among_the_indexes_carries_over(monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    shutil.copytree(Path(__file__).parents[1] / "api/format-2/gallery", "g")
    Path("g/index").mkdir()
    name = "options-all-f61cbd333bf8.h5"  # as that release named the settings of `bloom`
    Store({}, {"name": name, "value": {"height": 5}}).write(Path("g/index", name))
    with monkeypatch.context() as patch:
        for module in ("index_files", "state_files"):
            patch.setattr(f"gpuiris.gallery.{module}.make_folder", read_only)
        before = contents("g")
        assert height() == 5 and contents("g") == before
    gpuiris.info("g")
    shutil.rmtree("g/index")
    assert height() == 5

"""Galleries whose files are of different dates, or are missing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, contents, part, people

import gpuiris
from gpuiris.core.errors import GalleryError

pytestmark = pytest.mark.usefixtures("small_calibration")

ARRAYS = people(600)
IDS = ARRAYS["ids"]


def enrolled(path="g"):
    assert gpuiris.info(path, verify=True)
    return [name.decode() for name in gpuiris.Gallery(path).labels().ids if name]


def assert_refused_and_untouched(advice="gpuiris repair g"):
    before = contents("g")
    for command in (
        gpuiris.info,
        gpuiris.dedup,
        gpuiris.index,
        lambda path: gpuiris.export(path, "copy.npz"),
        lambda path: gpuiris.identify(path, part(ARRAYS, [0])),
        lambda path: gpuiris.enroll(path, part(ARRAYS, [599])),
        lambda path: gpuiris.remove(path, "nobody"),
    ):
        with pytest.raises(GalleryError, match=advice):
            command("g")
    assert contents("g") == before


@pytest.fixture(params=[256, 300], ids=["at the end of a segment", "within a segment"])
def backed_up(request, here, small_segments):
    """A gallery that has gained records and lost two since its backup. Returns its ids."""
    gpuiris.enroll("g", part(ARRAYS, slice(request.param)), encoder="ours")
    shutil.copytree("g", "backup")
    gpuiris.enroll("g", part(ARRAYS, slice(request.param, 590)))
    gpuiris.remove("g", IDS[[5, 400]])
    return enrolled()


def _delete(pattern):
    for path in Path("g").glob(pattern):
        path.unlink()


def _restore(pattern):
    for path in Path("backup").glob(pattern):
        shutil.copy(path, "g")


MISHAPS = {
    "a stale manifest": lambda: _restore("manifest.json"),
    "a lost manifest": lambda: _delete("manifest.json"),
    "a damaged manifest": lambda: Path("g/manifest.json").write_text("{"),
    "a lost journal": lambda: _delete("journal-*"),
    "old segments beside the new": lambda: _restore("segment-*"),
    "a backup copied over": lambda: _restore("*.*"),
    "all but the segments lost": lambda: (_restore("segment-*"), _delete("*.json")),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_repair_keeps_every_record_and_brings_back_none(mishap, backed_up):
    gpuiris.dedup("g", "before", threshold=0.3)
    MISHAPS[mishap]()
    assert_refused_and_untouched()
    assert gpuiris.repair("g").changed and enrolled() == backed_up
    assert np.packbits(ARRAYS["codes"][5]).tobytes() not in b"".join(contents("g").values())
    assert not gpuiris.repair("g").changed
    gpuiris.enroll("g", part(ARRAYS, slice(590, None)))
    if mishap != "all but the segments lost":  # only the manifest and the journal know these
        assert gpuiris.info("g")["encoder"] == "ours"
        assert len(gpuiris.dedup("g", since="before").status) == 598


def test_an_older_segment_in_place_of_a_lost_one(backed_up):
    Path("g", gpuiris.Gallery("g").manifest.segments[0].file).unlink()
    assert_refused_and_untouched("Restore what is missing")
    shutil.copy(Path("backup", gpuiris.Gallery("backup").manifest.segments[0].file), "g")
    assert "--drop-missing" in cli("repair", "g", ok=False).stderr
    assert "Rebuilt the manifest" in cli("repair", "g", "--drop-missing").stdout
    assert enrolled() == backed_up  # the journal remembers which record was removed


def test_records_are_given_up_only_on_request(backed_up):
    Path("g", gpuiris.Gallery("g").manifest.segments[1].file).unlink()
    before = contents("g")
    with pytest.raises(GalleryError, match="cannot be repaired without loss"):
        gpuiris.repair("g")
    assert contents("g") == before
    assert gpuiris.repair("g", drop_missing=True).lost == 255
    assert enrolled() == [name for name in backed_up if name not in IDS[256:512]]


@pytest.mark.parametrize("pattern", ["*.*", "segment-*"])
def test_files_of_a_copy_that_went_another_way_are_not_merged(pattern, backed_up):
    gpuiris.enroll("backup", people(100, seed=1))
    _restore(pattern)
    before = contents("g")
    with pytest.raises(GalleryError, match="not of the same gallery"):
        gpuiris.repair("g", drop_missing=True)
    assert contents("g") == before

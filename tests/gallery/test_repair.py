"""Galleries whose files are damaged, missing or of different dates."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import cli, contents, part, people

import gpuiris
from gpuiris.core.errors import GalleryError
from gpuiris.gallery.documents import write_document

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


def _spoil(path, dataset, offset, flipped=b"\x01"):
    """Flip these bits of a dataset in a file of the gallery."""
    with h5py.File(path) as file:
        start = file[dataset].id.get_offset() + offset
    content = bytearray(path.read_bytes())
    for index, bits in enumerate(flipped, start):
        content[index] ^= bits
    path.write_bytes(content)


def _segment(position):
    return Path("g", gpuiris.Gallery("g").manifest.segments[position].file)


@pytest.fixture
def gallery(here, small_segments, monkeypatch):
    """A block of codes is eight records."""
    monkeypatch.setattr("gpuiris.gallery.store.BLOCK_BYTES", 2048)
    gpuiris.enroll("g", part(ARRAYS, slice(300)))


@pytest.mark.parametrize("dataset", ["codes", "ids", "valid_bits", "checksums/masks"])
def test_a_flipped_bit_is_put_right(dataset, gallery):
    segments = gpuiris.Gallery("g").manifest.segments
    _spoil(_segment(0), dataset, 100)
    with pytest.raises(GalleryError, match="gpuiris repair"):
        gpuiris.info("g", verify=True)
    repaired = gpuiris.repair("g")
    assert repaired.changed and not repaired.causes and enrolled() == IDS[:300].tolist()
    assert gpuiris.Gallery("g").manifest.segments == segments


def test_damaged_records_are_named_and_the_others_saved(gallery):
    path = _segment(0)
    _spoil(path, "codes", 256 * 20, b"\xff\xff")
    _spoil(_segment(1), "subjects", 0, b"\x01\x01")
    before = contents("g")
    with pytest.raises(GalleryError, match=f"(?s)damaged in {path.name}.*{IDS[16]}.*{IDS[23]}"):
        gpuiris.repair("g")
    assert contents("g") == before
    repaired = gpuiris.repair("g", drop_missing=True)
    assert (repaired.lost, repaired.lost_ids) == (8, IDS[16:24].tolist())
    assert repaired.unlabelled == IDS[256:300].tolist()
    assert enrolled() == [*IDS[:16], *IDS[24:300]]
    assert gpuiris.remove("g", IDS[0]) == 1 and gpuiris.export("g", "all.npz") == 291


def test_an_older_version_supplies_the_damaged_records_but_no_corrected_label(gallery):
    shutil.copytree("g", "backup")
    Path("fix.csv").write_text(f"id,subject\n{IDS[2]},other\n")
    gpuiris.relabel("g", "fix.csv")
    path, segments = _segment(0), gpuiris.Gallery("g").manifest.segments
    _spoil(path, "masks", 0, b"\xff\xff")
    _restore("segment-*")
    assert gpuiris.repair("g").changed and gpuiris.Gallery("g").manifest.segments == segments
    path.write_bytes(b"")
    _restore("segment-*")
    with pytest.raises(GalleryError, match=f"{path.name} cannot be read"):
        gpuiris.repair("g")
    assert gpuiris.repair("g", drop_missing=True).unlabelled == [IDS[2]]
    assert enrolled() == IDS[:300].tolist() and gpuiris.Gallery("g").labels().subjects[2] == b""


def test_a_replaced_record_does_not_come_back_beside_its_successor(gallery, monkeypatch):
    shutil.copytree("g", "mixed")
    gpuiris.enroll("g", part(ARRAYS, [0]), replace=True)
    shutil.copy(_segment(1), "mixed")
    assert gpuiris.repair("mixed").templates == 300 and enrolled("mixed") == enrolled()
    with monkeypatch.context() as patch:  # as the repair of release 0.2.0 could leave a gallery
        patch.setattr("gpuiris.gallery.writer.Writer._check_ids", lambda _: None)
        gpuiris.enroll("g", part(ARRAYS, [1]))
    with pytest.raises(GalleryError, match=f"two records have the id '{IDS[1]}'"):
        gpuiris.info("g", verify=True)
    assert gpuiris.repair("g").changed and enrolled() == [*IDS[2:300], *IDS[:2]]


def test_a_damaged_index_is_deleted_and_damaged_state_only_on_request(gallery):
    gpuiris.index("g", "bloom", threshold=0.3, options={"height": 6})
    min(Path("g/index").glob("bloom-*")).write_bytes(b"")
    repaired = gpuiris.repair("g")
    assert repaired.changed and not repaired.rebuilt and enrolled()
    next(Path("g/state").glob("options-*")).write_text("{}")
    with pytest.raises(GalleryError, match="state/options"):
        gpuiris.repair("g")
    assert gpuiris.repair("g", drop_missing=True).changed and enrolled()


def test_marks_of_format_2_that_no_journal_names_are_not_deleted(here):
    shutil.copytree(Path(__file__).parents[1] / "api/format-2/gallery", "g")
    held = gpuiris.cases("g").cases.subject.tolist()
    path = next(Path("g").glob("marks-*"))
    marks = json.loads(path.read_bytes())
    newer = write_document(Path("g"), "marks", [*marks, marks[0] | {"note": "later"}])
    with pytest.raises(GalleryError, match=f"whether {newer} has the latest marks"):
        gpuiris.repair("g")
    gpuiris.repair("g", drop_missing=True)
    assert Path("g", newer).exists() and gpuiris.cases("g").cases.subject.tolist() == held

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import cli, contents, part, people

import gpuiris
from gpuiris.core.errors import DamagedFileError, GalleryError, InputError, OutputError
from gpuiris.gallery.writer import writing

pytestmark = pytest.mark.usefixtures("small_calibration")

ARRAYS = people(700)
PROBES = part(people(700, visit=1), slice(None, None, 20))


@pytest.fixture
def gallery(here, small_segments):
    gpuiris.enroll("g", part(ARRAYS, slice(600)))


def search(gallery="g", **settings):
    return list(gpuiris.identify(gallery, PROBES, **{"threshold": 0.3, **settings}).hits)


def test_appends_give_the_same_files_as_one_enrolment(gallery):
    for rows in (slice(1), slice(1, 256), slice(256, 257), slice(257, 600)):
        gpuiris.enroll("pieces", part(ARRAYS, rows))
    whole, pieces = (gpuiris.Gallery(name).manifest for name in ("g", "pieces"))
    assert pieces.segments == whole.segments and len(list(Path("pieces").glob("*.h5"))) == 3
    assert json.loads(cli("info", "pieces", "--json", "--verify").stdout)["templates"] == 600


def test_segments_are_plain_hdf5(gallery):
    with h5py.File(Path("g", gpuiris.Gallery("g").manifest.segments[1].file)) as file:
        assert json.loads(file.attrs["note"]) == {"first_number": 256, "columns": 128}
        assert file["codes"].chunks is None
        assert (np.unpackbits(file["codes"], axis=-1) == ARRAYS["codes"][256:512]).all()
        assert (file["ids"].asstr()[:] == ARRAYS["ids"][256:512]).all()


def test_the_first_stored_format_still_opens(tmp_path):
    """The fixture holds random bits, and was written when the format was fixed."""
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "g")
    assert gpuiris.info(tmp_path / "g", verify=True)["templates"] == 5
    stored = gpuiris.Gallery(tmp_path / "g").records(0)
    assert stored.labels.ids.tolist() == [b"a", b"b", b"", "é".encode(), b"e", b"f"]
    assert stored.templates.valid_bits.tolist() == [40, 40, 0, 40, 40, 40]
    assert gpuiris.enroll(tmp_path / "g", np.eye(2, 20)).templates == 6


def test_everything_created_is_private(here):
    mask = os.umask(0)
    try:
        gpuiris.synth("new/t.npz", count=50)
        gpuiris.enroll("deep/g", "new/t.npz")
        gpuiris.identify("deep/g", "new/t.npz", output="out/hits.csv", method="bloom")
        gpuiris.dedup("deep/g", "run")
    finally:
        os.umask(mask)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in here.rglob("*")}
    assert len(modes) > 20 and not [path for path, mode in modes.items() if mode & 0o077]


def test_a_second_writer_is_told(gallery):
    np.savez("more.npz", **part(ARRAYS, slice(600, None)))
    with writing(Path("g")):
        assert "Another process is writing" in cli("enroll", "g", "more.npz", ok=False).stderr
        assert "Another process is writing" in cli("remove", "g", "x", ok=False).stderr
        assert search()


def test_a_newer_format_and_other_peoples_folders_are_left_alone(gallery):
    manifest = Path("g/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format": 3', '"format": 4'))
    before = contents("g")
    for verb in (gpuiris.info, lambda path: gpuiris.enroll(path, PROBES)):
        with pytest.raises(GalleryError, match="Upgrade gpuiris"):
            verb("g")
    assert contents("g") == before
    manifest.unlink()
    before = contents("g")
    with pytest.raises(GalleryError, match=r"manifest\.json is missing"):
        gpuiris.enroll("g", PROBES)
    assert contents("g") == before
    Path("theirs/staging").mkdir(parents=True)
    Path("theirs/staging/work.txt").write_text("mine")
    for verb in (gpuiris.info, gpuiris.repair, lambda path: gpuiris.enroll(path, PROBES)):
        with pytest.raises(GalleryError, match="is not a gallery"):
            verb("theirs")
    assert list(contents("theirs").values()) == [b"mine"]


@pytest.mark.parametrize(
    "pattern", ["segment-*", "index/bloom-*", "index/cascade-*", "state/thr*", "manifest.json"]
)
def test_a_flipped_byte_cannot_change_a_result(pattern, gallery):
    def results():
        """Of the searches that read the file."""
        methods = [name for name in ("bloom", "cascade") if name in pattern or "/" not in pattern]
        return [search(threshold=None), *(search(method=name) for name in methods)]

    expected, random = results(), np.random.default_rng(0)
    path = min(Path("g").glob(pattern))
    whole, found = path.read_bytes(), 0
    # The metadata lies at the front, the arrays after it, and the checksums at the end.
    offsets = [
        *random.integers(min(2500, len(whole)), size=25),
        *random.integers(len(whole), size=12),
        -1,
    ]
    for offset in offsets:
        damaged = bytearray(whole)
        damaged[offset] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        try:
            assert results() == expected
        except GalleryError:
            found += 1
            with pytest.raises(GalleryError, match=r"damaged|Upgrade"):
                gpuiris.info("g", verify=True)
    assert found > 12


def test_only_the_blocks_that_are_read_are_checked(here):
    gpuiris.enroll("g", ARRAYS)
    path = next(Path("g").glob("segment-*"))
    record = np.packbits(ARRAYS["codes"][699]).tobytes()
    path.write_bytes(path.read_bytes().replace(record, record[::-1]))
    opened = gpuiris.Gallery("g")
    assert len(opened.templates(np.arange(100))) == 100
    with pytest.raises(DamagedFileError, match="'codes' fails its checksum from row 512"):
        opened.templates(np.array([699]))
    with pytest.raises(DamagedFileError):
        gpuiris.enroll("g", PROBES)
    assert "is damaged" in cli("info", "g", "--verify", ok=False).stderr


def test_remove_erases_a_record_from_every_file(gallery):
    methods = ("exhaustive", "bloom", "cascade")
    before, gone = [search(method=name) for name in methods], ARRAYS["ids"][[20, 300]]
    indexes = {path.name for path in Path("g/index").glob("[bc]*")}
    with pytest.raises(InputError, match="no record 'nobody'; nothing was removed"):
        gpuiris.remove("g", [*gone, "nobody"])
    assert "Removed 2" in cli("remove", "g", *gone).stdout
    everything = b"".join(contents("g").values())
    for row, present in ((20, False), (300, False), (21, True)):
        assert (np.packbits(ARRAYS["codes"][row]).tobytes() in everything) == present
        assert (ARRAYS["ids"][row].encode() in everything) == present
    kept = {path.name for path in Path("g/index").iterdir()}
    last = gpuiris.Gallery("g").manifest.segments[2].digest
    assert len(indexes) == 6 and kept == {name for name in indexes if last in name}
    for name, hits in zip(methods, before, strict=True):
        assert search(method=name) == [hit for hit in hits if hit["gallery_id"] not in gone] != hits
    assert gpuiris.enroll("g", part(ARRAYS, [20])).templates == 599


def test_a_gallery_with_every_record_removed(here):
    gpuiris.enroll("g", part(ARRAYS, slice(3)))
    gpuiris.remove("g", ARRAYS["ids"][:3])
    for method in ("exhaustive", "bloom", "cascade"):
        assert search(method=method, top=2) == []
        assert len(gpuiris.dedup("g", method=method, threshold=0.3).status) == 0
    assert gpuiris.enroll("g", ARRAYS).templates == 700


@pytest.mark.parametrize("method", ["exhaustive", "bloom", "cascade"])
def test_a_pinned_reader_keeps_its_snapshot_through_an_append_and_a_merge(method, gallery):
    expected, reader = search(method=method, top=3), gpuiris.Gallery("g").pinned()
    gpuiris.enroll("g", part(ARRAYS, slice(600, None)))
    assert search(reader, method=method, top=3) == expected != search(method=method, top=3)


@pytest.mark.parametrize("already_open", [False, True])
def test_a_removal_wins_over_a_readers_snapshot(already_open, gallery):
    reader = gpuiris.Gallery("g")
    if already_open:
        search(reader)
    gpuiris.remove("g", ARRAYS["ids"][[0, 20, 580]])
    assert search(reader, top=3) == search(top=3)
    old, new = (gpuiris.dedup(source, threshold=0.42) for source in (reader, "g"))
    assert list(old.pairs) == list(new.pairs) and len(old.status) == 597


def test_a_held_gallery_follows_appends_and_opens_only_what_is_new(gallery, monkeypatch):
    held, opened = gpuiris.Gallery("g"), []
    before = search(held, top=3)
    gpuiris.enroll("g", part(ARRAYS, slice(600, None)))
    expected, open_file = search(top=3), h5py.File

    def counted(file, mode, **options):
        opened.append(getattr(file, "name", ""))
        return open_file(file, mode, **options)

    monkeypatch.setattr(h5py, "File", counted)
    assert search(held, top=3) == search(held, top=3) == expected != before
    segments = [Path(name).name for name in opened if "segment" in name]
    assert segments == [held.latest().manifest.segments[2].file]


def test_a_filesystem_without_locks_is_named(gallery, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.raises(OutputError, match="has no file locks"):
        gpuiris.enroll("g", part(ARRAYS, slice(600, None)))
    assert search()


def test_an_append_indexes_only_its_own_segment(gallery):
    for method in ("bloom", "cascade"):
        search(method=method)
    before = {path: path.stat().st_mtime_ns for path in Path("g/index").glob("[bc]*")}
    gpuiris.enroll("g", part(ARRAYS, slice(600, None)))
    for method in ("bloom", "cascade"):
        search(method=method)
    after = {path: path.stat().st_mtime_ns for path in Path("g/index").glob("[bc]*")}
    assert len(after) == 6 and len(before.items() & after.items()) == 4


def test_a_search_that_cannot_write_builds_privately(gallery, monkeypatch, caplog):
    before = contents("g")
    with monkeypatch.context() as patch:

        def refuse(*_):
            raise OSError(30, "Read-only file system")

        patch.setattr("gpuiris.gallery.index_files.make_folder", refuse)
        patch.setattr("gpuiris.gallery.state_files.make_folder", refuse)
        found = search(method="bloom", threshold=None)
    assert contents("g") == before and "built in memory" in caplog.text
    assert found == search(method="bloom", threshold=None)

"""Galleries beyond the system's limits on files and maps, and on network storage."""

import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from helpers import part, people

import gpuiris
from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.gallery import memory, stored_file

pytestmark = pytest.mark.usefixtures("small_calibration")

ARRAYS = people(700)
PROBES = part(people(700, visit=1), slice(None, None, 20))


def search(gallery="g", **settings):
    return list(gpuiris.identify(gallery, PROBES, threshold=0.3, **settings).hits)


def maps_in(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


def test_more_segments_than_open_files_or_maps_are_each_checked_once(here, monkeypatch):
    gpuiris.enroll("whole", ARRAYS)
    expected = search("whole")
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 8)
    gpuiris.enroll("g", ARRAYS)
    monkeypatch.setattr(stored_file, "BUDGET", memory.Budget())
    monkeypatch.setattr(memory, "MAX_MAPS", 20)
    held, limits = gpuiris.Gallery("g"), resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = max(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 12, limits[1]))
    try:
        assert search() == search(held) == expected
        monkeypatch.setattr(stored_file, "checksum", lambda _: pytest.fail("hashed again"))
        monkeypatch.setattr("h5py.File", lambda *_: pytest.fail("parsed again"))
        assert search(held) == expected
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert 0 < maps_in(here / "g") <= 20


def test_running_out_of_maps_is_not_called_damage(here, monkeypatch):
    def exhausted(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    gpuiris.enroll("g", ARRAYS)
    monkeypatch.setattr(memory, "map_file", exhausted)
    with pytest.raises(GalleryError, match="max_map_count") as raised:
        search()
    assert not isinstance(raised.value, DamagedFileError)


@pytest.fixture
def network(here, small_segments, monkeypatch):
    """Storage on which a deleted file is gone for its readers too, and says so by ESTALE."""
    open_file = Path.open

    def open_or_stale(path, *arguments, **options):
        if path.suffix == ".h5" and not path.exists():
            raise OSError(errno.ESTALE, "Stale file handle")
        return open_file(path, *arguments, **options)

    gpuiris.enroll("g", part(ARRAYS, slice(600)))
    monkeypatch.setattr(memory, "is_shared_storage", lambda device: True)
    monkeypatch.setattr(Path, "open", open_or_stale)


@pytest.mark.parametrize("method", ["exhaustive", "cascade", "bloom"])
def test_a_segment_that_vanishes_is_read_from_its_successor(method, network, here):
    expected, reader = search(method=method), gpuiris.Gallery("g").pinned()
    assert len(reader.labels()) == 600 and not maps_in(here)  # a map would end in SIGBUS
    gpuiris.enroll("g", part(ARRAYS, slice(600, None)))
    gpuiris.remove("g", ARRAYS["ids"][[1]])
    codes = reader.templates(np.arange(2, 600)).unpack()[0]
    assert (codes == ARRAYS["codes"][2:600]).all()
    assert search(reader, method=method) == expected


def test_copies_from_network_storage_are_checked_and_bounded(network, monkeypatch):
    expected, budget = search(), memory.Budget()
    budget.limit(800_000)  # a quarter of that holds one full segment
    monkeypatch.setattr(stored_file, "BUDGET", budget)
    held = gpuiris.Gallery("g")
    assert search(held) == search(held) == expected and 0 < budget._bytes <= 200_000
    path = Path("g", held.manifest.segments[0].file)
    record = np.packbits(ARRAYS["codes"][9]).tobytes()
    path.write_bytes(path.read_bytes().replace(record, record[::-1]))
    with pytest.raises(DamagedFileError, match="fails its checksum"):
        search()


def test_network_filesystems_are_told_by_the_mount_table(monkeypatch):
    table = (
        "29 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        "90 29 0:52 / /mnt/a\\040b rw shared:7 - nfs4 server:/export rw,vers=4.2\n"
    )
    monkeypatch.setattr(Path, "read_text", lambda *_, **__: table)
    shared = memory.is_shared_storage.__wrapped__
    assert shared(os.makedev(0, 52)) and not shared(os.makedev(8, 1))

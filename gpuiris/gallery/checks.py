"""Checks all of a gallery: every checksum, and that its files agree with each other."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.progress import track
from gpuiris.core.records import quoted
from gpuiris.core.templates import Array
from gpuiris.gallery.documents import read_document
from gpuiris.gallery.index_files import IndexFiles
from gpuiris.gallery.manifest import repair_advice
from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.register_tables import Applications, Captures, State, open_files, read_table
from gpuiris.gallery.state_files import StateFiles, read_state_file


def repeated_ids(gallery: Gallery) -> Array:
    """The ids that more than one record has."""
    ids = np.concatenate([segment.ids() for segment in gallery.segments()])
    ids.sort()
    return np.unique(ids[1:][(ids[1:] == ids[:-1]) & (ids[1:] != b"")])


def _disagreement(gallery: Gallery, fault: str) -> DamagedFileError:
    return DamagedFileError(f"{gallery.path} is damaged: {fault}. {repair_advice(gallery.path)}")


def _check_register(gallery: Gallery) -> None:
    manifest = gallery.manifest
    for name in filter(None, (manifest.journal, manifest.marks)):
        read_document(gallery.path / name)
    files, held = open_files(gallery.path, manifest.register), gallery.held()
    for file in files:
        file.verify()
    for segment in held.segments():
        segment.records()
    owners, applications = (
        read_table(Captures, files[:1]).application,
        read_table(Applications, files[1:]),
    )
    with_captures = np.unique(owners[owners > 0])
    if not (
        np.array_equal(owners > 0, held.labels().ids != b"")
        and np.array_equal(with_captures, np.flatnonzero(applications.state <= State.CLOSED))
        and (applications.first + applications.count).max() <= gallery.end
    ):
        raise _disagreement(gallery, "its register does not agree with its records")


def check_contents(gallery: Gallery) -> None:
    """The files that the manifest names. A writer may replace some of them meanwhile."""
    while True:
        try:
            _check_register(gallery)
            break
        except (FileNotFoundError, DamagedFileError):
            if (latest := gallery.latest()).manifest == gallery.manifest:
                raise
            gallery = latest
    with track("Verifying", len(gallery.manifest.segments), "segments") as advance:
        for segment in gallery.segments():
            segment.records()
            advance(1)
    for repeat in repeated_ids(gallery)[:1]:
        raise _disagreement(gallery, f"two records have the id {quoted(repeat)}")


def _damaged(
    paths: list[Path], check: Callable[[Path], object]
) -> Iterator[tuple[Path, DamagedFileError]]:
    for path in paths:
        try:
            with suppress(FileNotFoundError):
                check(path)
        except DamagedFileError as error:
            yield path, error


def damaged_state(gallery: Path) -> dict[Path, DamagedFileError]:
    return dict(_damaged(StateFiles(gallery).files(), read_state_file))


def damaged_indexes(gallery: Path) -> dict[Path, DamagedFileError]:
    indexes = IndexFiles(gallery)

    def check(path: Path) -> None:
        if opened := indexes.load(path):
            opened.verify()

    return dict(_damaged(indexes.files(), check))


def check_everything(gallery: Gallery) -> None:
    check_contents(gallery)
    for error in (damaged_state(gallery.path) | damaged_indexes(gallery.path)).values():
        raise error

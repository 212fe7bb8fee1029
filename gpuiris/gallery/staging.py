"""Commits a change to a gallery, and tells an unfinished change from a damaged gallery.

A writer puts its new files and its new manifest in the folder `staging/`. Writing `change.json`
there commits the change. The files are then moved into place, the manifest after them, and the
files that the change replaces are deleted. Any command can finish those steps.

So every file in the gallery's own folder was committed once, and only a committed change deletes
one. Any other difference between the manifest and the files comes from outside, as from a
backup, and is left for `repair`.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from fnmatch import filter as matching
from pathlib import Path

import xxhash

from gpuiris.core.errors import BusyError, DamagedFileError, OutputError
from gpuiris.core.files import PARTIAL, locked, sync, write_json
from gpuiris.gallery.index_files import IndexFiles
from gpuiris.gallery.manifest import MANIFEST, Manifest, repair_advice

STAGING = "staging"
CHANGE = "change.json"
CONTENT_FILES = ("segment-*.h5", "held-*.h5", "register-*.h5", "journal-*.json", "marks-*.json")


def content_files(folder: Path) -> frozenset[str]:
    """The names of the segments, registers, journals and marks that lie in `folder`."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 - several times faster on 50,000 files
    except (FileNotFoundError, NotADirectoryError):
        names = []
    return frozenset(name for pattern in CONTENT_FILES for name in matching(names, pattern))


def _manifest_checksum(folder: Path) -> str | None:
    try:
        return xxhash.xxh3_128_hexdigest((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None


@dataclass(frozen=True)
class Change:
    """The checksums of the manifest `before` and `after`, and the files that come and go."""

    before: str | None
    after: str | None
    added: list[str]
    retired: list[str]

    @classmethod
    def pending(cls, folder: Path) -> Change | None:
        """The change that has been committed and is not finished."""
        try:
            return cls(**json.loads((folder / STAGING / CHANGE).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError):
            return cls("damaged", "damaged", [], [])

    def belongs_to(self, folder: Path) -> bool:
        """False if the folder has been restored, whole or in part, since the change was made."""
        return _manifest_checksum(folder) in (self.before, self.after)


def commit(folder: Path, manifest: Manifest) -> None:
    """Make `manifest` the gallery's. The files that it names are in the folder or are staged."""
    staging, present = folder / STAGING, content_files(folder)
    manifest.write(staging)
    change = Change(
        before=_manifest_checksum(folder),
        after=_manifest_checksum(staging),
        added=sorted(manifest.files & content_files(staging)),
        retired=sorted(present - manifest.files),
    )
    write_json(staging / CHANGE, asdict(change))
    settle(folder)


def settle(folder: Path) -> None:
    """Finish a committed change, or discard one that was not. The caller holds the lock."""
    staging, change = folder / STAGING, Change.pending(folder)
    if change:
        if not change.belongs_to(folder) or not _can_finish(folder, change):
            raise DamagedFileError(
                f"{staging} holds an unfinished change that does not fit the rest of the "
                f"gallery. {repair_advice(folder)}"
            )
        for name in change.added:
            with suppress(FileNotFoundError):
                (staging / name).replace(folder / name)
        sync(folder)
        with suppress(FileNotFoundError):
            (staging / MANIFEST).replace(folder / MANIFEST)
        sync(folder)
        for name in change.retired:
            (folder / name).unlink(missing_ok=True)
        IndexFiles(folder).sweep(Manifest.read(folder))
        sync(folder)
        (staging / CHANGE).unlink()
    if staging.exists():
        shutil.rmtree(staging)
    for draft in folder.glob(f".*{PARTIAL}"):
        draft.unlink()


def _can_finish(folder: Path, change: Change) -> bool:
    """Whether all that the new manifest names is at hand, so that the old files may go."""
    for location in (folder / STAGING, folder):
        if change.after and _manifest_checksum(location) == change.after:
            at_hand = content_files(folder) | (content_files(folder / STAGING) & set(change.added))
            return Manifest.read(location).files <= at_hand
    return False


def _settle_if_abandoned(folder: Path) -> None:
    """A removal that was killed must not leave its record on disk until the next writer."""
    # A live writer holds the lock, and read-only storage cannot be locked.
    if (folder / STAGING).is_dir() and _is_gallery(folder):
        with suppress(BusyError, OutputError, OSError), locked(folder):
            settle(folder)


def _is_gallery(folder: Path) -> bool:
    """Someone else's folder may also hold one called `staging`, and must be left alone."""
    if change := Change.pending(folder):
        return change.before != "damaged"
    return bool(Manifest.read(folder))


def checked_manifest(folder: Path) -> Manifest:
    """The manifest, if the gallery's files are the ones that it names."""
    manifest, present = Manifest.read(folder), content_files(folder)
    change = Change.pending(folder)
    while True:
        explained = {*change.added, *change.retired} if change else set()
        missing, unnamed = manifest.files - present, present - manifest.files - explained
        if not missing and not unnamed:
            return manifest
        # A writer may have been at work between the three reads. Only a lasting difference counts.
        again = Manifest.read(folder), content_files(folder), Change.pending(folder)
        if again == (manifest, present, change):
            raise _disagreement(folder, missing, unnamed)
        manifest, present, change = again


def current_manifest(folder: Path) -> Manifest:
    """As `checked_manifest`, after finishing what a killed writer left."""
    _settle_if_abandoned(folder)
    return checked_manifest(folder)


def _disagreement(
    folder: Path, missing: frozenset[str], unnamed: frozenset[str]
) -> DamagedFileError:
    def listed(names: frozenset[str]) -> str:
        return min(names) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")

    if not unnamed:
        return DamagedFileError(
            f"{folder} is missing {listed(missing)}. Restore what is missing from a backup. "
            f"If there is none, see `gpuiris repair {folder}`."
        )
    lacks = f", and lacks {listed(missing)}" if missing else ""
    return DamagedFileError(
        f"{folder} does not agree with its manifest: it holds {listed(unnamed)}, which the "
        f"manifest does not name{lacks}. Files of different dates have been mixed. "
        f"{repair_advice(folder)} To go back to a backup instead, restore it to an empty folder."
    )

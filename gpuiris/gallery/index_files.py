"""Side files: indexes and calibrations, which any reader may build and publish.

A side file is named `KIND-CONTENT-SETTINGS.h5`. CONTENT is the digest of the segment or of the
segments that it describes, so a stale one is never used, and the next writer deletes it.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.files import make_folder
from gpuiris.core.progress import log
from gpuiris.core.version import VERSION
from gpuiris.gallery.manifest import Manifest
from gpuiris.gallery.store import MappedStore, Store, fingerprint

FOLDER = "index"
ANY_CONTENT = "all"
REMEDY = "Delete it; the next search builds it again."


def _current(manifest: Manifest) -> set[str]:
    settled = (manifest.content(1 << k) for k in range(len(manifest.segments).bit_length()))
    return {
        ANY_CONTENT,
        manifest.content(),
        *settled,
        *(entry.digest for entry in manifest.segments),
    }


class IndexFiles:
    def __init__(self, gallery: Path) -> None:
        self._gallery = gallery
        self._folder = gallery / FOLDER
        self._warned = False

    def path(self, kind: str, content: str, settings: Any) -> Path:
        # Another release may build differently. The user's own choices outlive releases.
        release = None if content == ANY_CONTENT else VERSION
        return self._folder / f"{kind}-{content}-{fingerprint([settings, release])[:12]}.h5"

    def files(self) -> list[Path]:
        return sorted(self._folder.glob("*-*-*.h5"))

    def load(self, path: Path) -> MappedStore | None:
        try:
            store = MappedStore(path, REMEDY)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        if store.note["name"] != path.name:
            raise DamagedFileError(f"{path} was built for other content. {REMEDY}")
        return store

    def publish(self, path: Path, arrays: dict[str, Any], value: Any = None) -> None:
        make_folder(self._folder)
        Store(arrays, {"name": path.name, "value": value}).write(path)
        # A removal that committed meanwhile must not leave its record behind in here.
        if path.name.split("-")[1] not in _current(Manifest.read(self._gallery)):
            path.unlink(missing_ok=True)

    def obtain(self, path: Path, build: Callable[[], tuple[dict[str, Any], Any]]) -> Store:
        """The file at `path`, built from `build()`'s arrays and value if it is missing."""
        if store := self.load(path):
            return store
        arrays, value = build()
        try:
            self.publish(path, arrays, value)
        except OSError as error:
            if not self._warned:
                log.warning(
                    f"Cannot write to {self._folder} ({error.strerror}); "
                    "what the search needs is built in memory, for this run only."
                )
            self._warned = True
        return self.load(path) or Store(arrays, {"value": value})

    def sweep(self, manifest: Manifest) -> None:
        """Delete the files of content that is gone, and unfinished ones, which may hold some."""
        keep = _current(manifest)
        stale = [path for path in self.files() if path.name.split("-")[1] not in keep]
        for path in [*stale, *self._folder.glob(".*.partial")]:
            with suppress(FileNotFoundError):
                path.unlink()

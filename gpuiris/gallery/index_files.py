"""Index files: indexes and calibrations, which any reader may build and publish.

An index file is named `KIND-CONTENT-SETTINGS.h5`. CONTENT is the digest of the segment or of the
segments that it describes, so a stale one is never used, and the next writer deletes it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.files import PARTIAL, make_folder
from gpuiris.core.progress import log
from gpuiris.core.version import VERSION
from gpuiris.gallery.manifest import Manifest
from gpuiris.gallery.store import Store, fingerprint
from gpuiris.gallery.stored_file import OpenFile, StoredFile

FOLDER = "index"
FORMER_STATE = "all"  # in place of CONTENT, where formats 1 and 2 kept state among the indexes
REMEDY = "Delete it; the next search builds it again."


def _content(path: Path) -> str:
    return path.name.split("-")[1]


def _is_stale(path: Path, manifest: Manifest) -> bool:
    return _content(path) not in manifest.contents


class IndexFiles:
    """The index files of one gallery. Each is read and checked once, however often it is used."""

    def __init__(self, gallery: Path) -> None:
        self._gallery = gallery
        self._folder = gallery / FOLDER
        self._loaded: dict[Path, StoredFile] = {}
        self._unpublished: dict[Path, Store] = {}

    def path(self, kind: str, content: str, settings: Any) -> Path:
        # Another release may build differently.
        return self._folder / f"{kind}-{content}-{fingerprint([settings, VERSION])[:12]}.h5"

    def files(self) -> list[Path]:
        paths = self._folder.glob("*-*-*.h5")
        return sorted(path for path in paths if _content(path) != FORMER_STATE)

    def load(self, path: Path) -> OpenFile | None:
        """The file's arrays, which stay readable even if a writer deletes it; or None."""
        try:
            file = self._loaded.pop(path, None) or StoredFile(path, REMEDY)
            if file.note["name"] != path.name:
                raise DamagedFileError(f"{path} was built for other content. {REMEDY}")
            opened = file.open()
            if opened.copied:
                opened.verify()  # reads all of it now, since it could vanish in mid-search
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        self._loaded[path] = file
        return opened

    def publish(self, path: Path, arrays: dict[str, Any], value: Any = None) -> None:
        make_folder(self._folder)
        Store(arrays, {"name": path.name, "value": value}).write(path)
        self._loaded.pop(path, None)
        # A removal that committed meanwhile must not leave its record behind in here.
        if _is_stale(path, Manifest.read(self._gallery)):
            path.unlink(missing_ok=True)

    def obtain(self, path: Path, build: Callable[[], tuple[dict[str, Any], Any]]) -> Store:
        """The file at `path`, built from `build()`'s arrays and value if it is missing."""
        if store := self._unpublished.get(path) or self.load(path):
            return store
        arrays, value = build()
        try:
            self.publish(path, arrays, value)
        except FileNotFoundError:
            pass  # a writer swept the draft away
        except OSError as error:
            if not self._unpublished:
                log.warning(
                    f"Cannot write to {self._folder} ({error.strerror}); "
                    "what the search needs is built in memory, for this run only."
                )
        return self.load(path) or self.keep(path, lambda: Store(arrays, {"value": value}))

    def keep(self, path: Path, build: Callable[[], Store]) -> Store:
        """What would be the file at `path`, held in memory and never published."""
        if path not in self._unpublished:
            self._unpublished[path] = build()
        return self._unpublished[path]

    def forget_stale(self, manifest: Manifest) -> None:
        """Release the memory and maps of content that is gone."""
        for held in (self._loaded, self._unpublished):
            for path in [path for path in list(held) if _is_stale(path, manifest)]:
                held.pop(path, None)

    def sweep(self, manifest: Manifest) -> None:
        """Delete the files of content that is gone, and unfinished ones, which may hold some."""
        stale = [path for path in self.files() if _is_stale(path, manifest)]
        for path in [*stale, *self._folder.glob(f".*{PARTIAL}")]:
            path.unlink(missing_ok=True)

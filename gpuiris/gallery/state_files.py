"""State: the small values that belong to a gallery and cannot be rebuilt from its records.

Searches write some of them, so they are outside the manifest and need no lock. Each value has a
file of its own, `state/KIND-KEY.json`, which is replaced whole.
"""

import errno
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.files import PARTIAL, make_folder, write_json
from gpuiris.gallery import index_files
from gpuiris.gallery.store import fingerprint
from gpuiris.gallery.stored_file import StoredFile

FOLDER = "state"
REMEDY = "Restore that file from a backup, or give it up with `gpuiris repair --drop-missing`."


def is_read_only(error: OSError) -> bool:
    return error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)


def read_state_file(path: Path) -> Any:
    if path.suffix == ".h5":
        return StoredFile(path, REMEDY).note["value"]
    try:
        stored = json.loads(path.read_bytes())
        if stored["checksum"] != fingerprint([path.name, stored["value"]]):
            raise ValueError("it fails its checksum")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged ({error}). {REMEDY}") from error
    return stored["value"]


class StateFiles:
    """A `kind` is one word. A `key` and a value are anything that JSON can hold."""

    def __init__(self, gallery: Path) -> None:
        self.folder = gallery / FOLDER
        self._index = gallery / index_files.FOLDER

    def _paths(self, kind: str, key: Any) -> tuple[Path, Path]:
        """Where a value is kept, and where formats 1 and 2 kept it."""
        name = fingerprint([key, None])[:12]
        former = self._index / f"{kind}-{index_files.FORMER_STATE}-{name}.h5"
        return self.folder / f"{kind}-{name}.json", former

    def _former_files(self) -> list[Path]:
        return sorted(self._index.glob(f"*-{index_files.FORMER_STATE}-*.h5"))

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*-*.json")) + self._former_files()

    def read(self, kind: str, key: Any) -> Any:
        """The value, or None."""
        path, former = self._paths(kind, key)
        for place in (path, former, path):  # another process may be carrying it over
            with suppress(FileNotFoundError, NotADirectoryError):
                return read_state_file(place)
        return None

    def read_all(self, kind: str) -> list[Any]:
        """The values of every key, in no particular order."""
        values = []
        for path in sorted(self.folder.glob(f"{kind}-*.json")):
            with suppress(FileNotFoundError):
                values.append(read_state_file(path))
        return values

    def write(self, kind: str, key: Any, value: Any) -> None:
        self._write(self._paths(kind, key)[0], value)

    def _write(self, path: Path, value: Any) -> None:
        value = json.loads(json.dumps(value))
        stored = {"value": value, "checksum": fingerprint([path.name, value])}
        while True:
            make_folder(self.folder)
            with suppress(FileNotFoundError):  # a writer has swept the draft away
                return write_json(path, stored)

    def delete(self, kind: str, key: Any) -> None:
        for path in reversed(self._paths(kind, key)):
            if path.exists():  # on read-only storage, even deleting nothing fails
                path.unlink(missing_ok=True)

    def carry_over(self) -> None:
        """Move what an earlier format kept in `index/`. A damaged file is left for `repair`."""
        for former in self._former_files():
            kind, _, name = former.stem.split("-", 2)
            path = self.folder / f"{kind}-{name}.json"
            with suppress(FileNotFoundError, DamagedFileError):
                if not path.exists():
                    self._write(path, read_state_file(former))
                former.unlink()

    def sweep(self) -> None:
        """Delete the drafts that killed processes have left."""
        for draft in self.folder.glob(f".*{PARTIAL}"):
            draft.unlink(missing_ok=True)

"""Files that only their owner can read, and that appear whole or not at all."""

import errno
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from gpuiris.core.errors import BusyError, OutputError

PathLike: TypeAlias = str | os.PathLike[str]

PARTIAL = ".partial"
LOCK = "writer.lock"


def make_folder(path: Path) -> None:
    """Create `path` and any missing parents, all private."""
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def drafts_pattern(name: str) -> str:
    """For what `replacing` leaves if it is killed. `name` is a pattern too."""
    return f".{name}.????????{PARTIAL}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a private file to fill; on success, sync it and rename it to `path`."""
    descriptor, name = tempfile.mkstemp(PARTIAL, f".{path.name}.", path.parent)
    os.close(descriptor)
    draft = Path(name)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.errno and not error.filename:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Be the only writer of `folder`. The lock ends with the process, however that ends."""
    from filelock import FileLock, Timeout

    # The fallback would be a lock that outlives a killed process.
    lock = FileLock(folder / LOCK, timeout=wait_seconds, mode=0o600, fallback_to_soft=False)
    try:
        held = lock.acquire()
    except Timeout:
        raise BusyError(
            f"Another process is writing to {folder}. Try again when it has finished."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise OutputError(
            f"The filesystem of {folder} has no file locks, so two writers could not be kept "
            "apart. Mount it with locks (`flock` on Lustre), or write to another filesystem."
        ) from None
    with held:
        yield


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

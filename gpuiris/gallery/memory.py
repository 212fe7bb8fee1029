"""Memory for stored files, within the system's limits on open files, maps and memory."""

import ctypes
import mmap
import os
import threading
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from gpuiris.core.templates import Array

# Linux allows a process 65,530 maps by default, and libraries and large arrays need some too.
MAX_MAPS = 32_000
MEMORY_SHARE = 0.25  # of the machine's memory, or of the process's limit, that files may take up

NETWORK_FILESYSTEMS = (
    *("afs", "beegfs", "ceph", "cifs", "fuse", "gfs2", "glusterfs", "gpfs", "lustre", "nfs"),
    *("ocfs2", "panfs", "smb", "wekafs"),
)

Item = TypeVar("Item")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_file(descriptor: int, size: int) -> Array:
    """A file as read-only bytes. Python's `mmap` would keep a descriptor open for each file."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # The size is part of a ctypes type, and each type is kept for good. So sizes are rounded up.
    buffer = (ctypes.c_uint8 * (1 << size.bit_length())).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8, size)


def blank_memory(size: int) -> Array:
    """Writable bytes that take up memory only where they are written."""
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)


@cache
def is_shared_storage(device: int) -> bool:
    """Whether another machine can delete a file on this device while we have it open.

    Reading such a file then fails with ESTALE, which can be handled. Touching a map of it
    kills the process with SIGBUS, so it must not be mapped.
    """
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(FileNotFoundError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            mount, _, filesystem = line.partition(" - ")
            if mount.split()[2] == number:
                return filesystem.startswith(NETWORK_FILESYSTEMS)
    return False


class Budget(Generic[Item]):
    """Counts the holders of maps and copies. A holder that is dropped leaves by itself.

    Mapped pages are limited only in a process that is charged for them: see `limit`.
    """

    def __init__(self) -> None:
        self._holders: dict[int, tuple[weakref.finalize[..., Item], int]] = {}
        self._bytes = 0
        self._lock = threading.RLock()
        self.max_bytes = int(
            MEMORY_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        )
        self._charged_for_maps = False

    def limit(self, process_bytes: int) -> None:
        """Keep maps and copies together well within a limit on the process's resident memory."""
        self.max_bytes = int(MEMORY_SHARE * process_bytes)
        self._charged_for_maps = True

    def admit(self, holder: Item, size: int, copied: bool) -> list[Item]:
        """Count a new holder of a file's memory, and return those that must now release theirs."""
        cost = size if copied or self._charged_for_maps else 0
        evicted = []
        with self._lock:
            self._forget(id(holder))
            while self._holders and (
                len(self._holders) >= MAX_MAPS or (cost and self._bytes + cost > self.max_bytes)
            ):
                # A search passes over the files in a cycle. Evicting the oldest would evict each
                # one just before its next use, so the first files stay and the newest makes way.
                newest = next(reversed(self._holders))
                if alive := self._holders[newest][0].peek():
                    evicted.append(alive[0])
                self._forget(newest)
            self._holders[id(holder)] = weakref.finalize(holder, self._forget, id(holder)), cost
            self._bytes += cost
        return evicted

    def _forget(self, key: int) -> None:
        with self._lock:
            if entry := self._holders.pop(key, None):
                finalizer, cost = entry
                finalizer.detach()
                self._bytes -= cost

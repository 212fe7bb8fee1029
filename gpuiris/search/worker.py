"""What runs on a dask worker. Tasks name the gallery and their probes, and carry neither."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from gpuiris.backends import choose
from gpuiris.backends.protocol import Capacity
from gpuiris.core.errors import ClusterError, GalleryError
from gpuiris.core.version import VERSION
from gpuiris.gallery import Gallery
from gpuiris.gallery.manifest import Stamp
from gpuiris.gallery.stored_file import BUDGET
from gpuiris.methods.base import Goal, Method
from gpuiris.search.delivery import received
from gpuiris.search.probe_files import ProbeArrays, ProbePaths
from gpuiris.search.sifting import search_task
from gpuiris.search.tasks import Outcome, ProbeRange

# One task uses all of a worker's cores or its whole GPU, however many threads dask gave it.
_busy = threading.Lock()


@dataclass(frozen=True)
class GalleryName:
    """What a worker needs to open the driver's snapshot. `content` changes with a removal."""

    version: str
    path: str
    stamp: Stamp
    content: str

    @classmethod
    def of(cls, gallery: Gallery) -> "GalleryName":
        return cls(VERSION, str(gallery.path), gallery.stamp, gallery.manifest.content)


class Greeting(NamedTuple):
    """The backend that a worker has taken, a line that says why, and its capacity."""

    backend: str
    note: str
    capacity: Capacity


@lru_cache(maxsize=1)
def _open(path: str) -> Gallery:
    """Held from run to run, so that its segments stay checked and on the GPU."""
    return Gallery(path)


@lru_cache(maxsize=1)
def _snapshot(name: GalleryName) -> Gallery:
    try:
        return _open(name.path).as_of(name.stamp)
    except (GalleryError, OSError) as error:
        raise ClusterError(
            f"A worker cannot see the gallery. It must be at {name.path} on every machine. "
            f"({error})"
        ) from None


def greet(name: GalleryName, backend: str, memory_limit: int | None) -> Greeting:
    """Check that this worker can do the run's tasks."""
    with _busy:
        if name.version != VERSION:
            raise ClusterError(
                f"A worker runs gpuiris {VERSION}, not {name.version}. "
                "Install one version everywhere."
            )
        if memory_limit:  # dask counts mapped pages as memory in use, and pauses a full worker
            BUDGET.limit(memory_limit)
        _snapshot(name)
        chosen, note = choose(backend)
        return Greeting(chosen.name, note, chosen.capacity)


def search(
    name: GalleryName,
    backend: str,
    goal: Goal,
    method: Method,
    probes: ProbeRange,
    segments: Sequence[int],
    delivered: ProbePaths | ProbeArrays | None = None,
    first_row: int = 0,
) -> Outcome:
    """`backend` is the one that the greeting named, so that no task falls back to another.

    Probes that are not the gallery's own records are the rows of `delivered` from `first_row` on.
    """
    with _busy:
        gallery = _snapshot(name)
        if delivered is not None:
            rows = slice(first_row, first_row + len(probes))
            probes = replace(probes, probes=received(delivered, rows, gallery.geometry.columns))
        return search_task(gallery, choose(backend)[0], goal, method, probes, segments)

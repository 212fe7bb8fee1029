"""One pool of threads for work that releases the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from gpuiris.core.templates import chunks

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def usable_cores() -> int:
    """`NUMBA_NUM_THREADS` if set, else the cores that this process may run on."""
    if threads := os.environ.get("NUMBA_NUM_THREADS"):
        return max(1, int(threads))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), "gpuiris")


os.register_at_fork(after_in_child=_pool.cache_clear)


def parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` on each item, in order. It must not call this function itself."""
    if len(items) == 1 or usable_cores() == 1:
        return [work(item) for item in items]
    return list(_pool().map(work, items))


def thread_chunks(count: int, least: int = 1, most: int = 1 << 30) -> list[slice]:
    """Slices of `least` to `most` items, a few for each thread, so that all finish together."""
    return chunks(count, min(most, max(least, -(-count // (4 * usable_cores())))))

"""A stand-in for CuPy on an H100 whose kernels do nothing, for timing the host.

Device arrays have a shape and no memory. The lists that the host reads back are filled with
random pairs, as many as a real run gives, so that the host has its real work to do on them.
"""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuiris.core.templates import Array

# Of a de-duplication of IITD `lg` templates among spliced ones, at the threshold 0.3547.
CONFIRMED_SHARE = 4e-7  # of the pairs, which pass both stages of the screen
MATCHED_SHARE = 5e-9  # of the pairs: 40,000 among four million records
SIFTED_SHARE = 1e-8  # of the pairs, that are the sieve's candidates at 0.333; assumed, not measured
MATCHES_AMONG_SCORED = 0.02
GOOD_COUNTS = (1000, 8000, 0)  # a match's differing bits, valid bits and shift


class DeviceArray:
    """`content` is shared with the array's views: a function that fills a copy on the host."""

    def __init__(self, cupy: "StandIn", shape: Any, dtype: Any, content: Any = None) -> None:
        self.shape = tuple(shape) if isinstance(shape, tuple) else (shape,)
        self._cupy, self.dtype, self.size = cupy, np.dtype(dtype), math.prod(self.shape)
        self.content = content or SimpleNamespace(fill=None, entries=[])

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: int | slice) -> "DeviceArray":
        first = (len(range(len(self))[rows]),) if isinstance(rows, slice) else ()
        return DeviceArray(self._cupy, first + self.shape[1:], self.dtype, self.content)

    def set(self, array: Array) -> None:
        self._cupy.uploaded_bytes += array.nbytes

    def get(self, out: Array | None = None, blocking: bool = True) -> Array:
        self._cupy.waits += blocking
        started = time.thread_time()
        copy = np.empty(self.shape, self.dtype) if out is None else out
        copy[...] = 0
        if self.content.fill:
            self.content.fill(copy)
        self._cupy.stand_in_seconds += time.thread_time() - started
        return copy


class Stream:
    """Work on a `non_blocking` stream is never done until the host has waited for it."""

    def __init__(self, cupy: "StandIn", non_blocking: bool = False) -> None:
        self.cupy, self.recorded, self.reached = cupy, 0, 0 if non_blocking else math.inf

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def record(self) -> "Event":
        self.recorded += 1
        return Event(self, self.recorded)

    def wait_event(self, event: "Event") -> None:
        pass


class Event:
    def __init__(self, stream: Stream, position: int) -> None:
        self._stream, self._position = stream, position

    @property
    def done(self) -> bool:
        return self._stream.reached >= self._position

    def synchronize(self) -> None:
        self._stream.cupy.waits += 1
        self._stream.reached = max(self._stream.reached, self._position)


class StandIn:
    """`stand_in_seconds` is the processor time that went into making up results."""

    def __init__(self, free_bytes: int = 79 << 30) -> None:
        self.waits = self.launches = self._probes_in_step = self.uploaded_bytes = 0
        self.stand_in_seconds = 0.0
        self._random = np.random.default_rng(0)
        self._free_pinned: dict[int, list[Array]] = defaultdict(list)
        device = SimpleNamespace(id=0, compute_capability="90", mem_info=(free_bytes, free_bytes))
        properties, current = {"name": b"stand-in", "multiProcessorCount": 132}, Stream(self)
        self.cuda = SimpleNamespace(
            Device=lambda: device,
            Stream=partial(Stream, self),
            get_current_stream=lambda: current,
            alloc_pinned_memory=self._pinned,
            runtime=SimpleNamespace(getDeviceProperties=lambda _: properties),
        )
        self.empty = self.zeros = partial(DeviceArray, self)

    def get_default_memory_pool(self) -> Any:
        return SimpleNamespace(
            get_limit=int,
            total_bytes=int,
            set_limit=lambda size: None,
            free_all_blocks=lambda: None,
        )

    def _pinned(self, size: int) -> Any:
        """From a pool of powers of two, as in CuPy."""
        free = self._free_pinned[size.bit_length()]
        buffer = free.pop() if free else np.empty(1 << size.bit_length(), np.uint8)
        lent = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(lent, free.append, buffer)
        return lent.data

    def RawModule(self, code: str, options: tuple[str, ...]) -> Any:
        return SimpleNamespace(get_function=lambda name: partial(self._launch, name))

    def _launch(self, name: str, grid: Any, block: Any, arguments: Any, shared_mem: int) -> None:
        self.launches += 1
        started = time.thread_time()
        # The positions are those of the kernels' parameters.
        if name == "confirm":
            first_probe, probes, first_row, rows = arguments[4:8]
            self._list(arguments[-4:], first_probe, probes, first_row, rows, CONFIRMED_SHARE, ())
        elif name == "score_survivors":
            first_probe, _, first_row, rows = arguments[-4:]
            probes = self._probes_in_step
            self._list(arguments[13:17], first_probe, probes, first_row, rows, MATCHED_SHARE)
        elif name == "make_queries":
            self._probes_in_step = arguments[7]
        elif name == "score_leaves":
            descents, count, _, first_probe, first_row, rows = arguments[-7:-1]
            probes = descents // count
            self._list(arguments[13:17], first_probe, probes, first_row, rows, MATCHED_SHARE)
        elif name == "enter":
            self._enter(arguments)
        elif name == "hold":
            self._hold(arguments)
        elif name == "score_pairs":
            arguments[-1].content.fill = self._fill_scores
        self.stand_in_seconds += time.thread_time() - started

    def _enter(self, arguments: Any) -> None:
        """The entries are spread evenly over the buckets."""
        lines, copies, writing, places = (arguments[at] for at in (1, 4, 8, 9))
        if not writing:
            each = places.content.entries
            each.append(int(lines) * int(copies) // len(places))
            places.content.fill = lambda counts: np.copyto(counts[:, 1:], np.array(each)[:, None])

    def _hold(self, arguments: Any) -> None:
        """The slots get random rows, of all the blocks up to this one."""
        rows, held_from, slots = arguments[15], int(arguments[23]), arguments[24]
        met = held_from - 1 + len(rows)

        def fill(copy: Array) -> None:
            count = self._random.poisson(SIFTED_SHARE * len(copy) * met)
            places = self._random.integers(copy.size, size=count)
            copy.ravel()[places] = 1 + self._random.integers(met, size=count)

        slots.content.fill = fill

    def _fill_scores(self, scores: Array) -> None:
        scores[:: round(1 / MATCHES_AMONG_SCORED)] = GOOD_COUNTS

    def _list(
        self,
        results: Any,
        first_probe: int,
        probes: int,
        first_row: int,
        rows: int,
        share: float,
        counts: tuple[int, ...] = GOOD_COUNTS,
    ) -> None:
        entries, _, tally, step = results
        count = self._random.poisson(share * int(probes) * int(rows))
        new = np.empty((count, 3 + len(counts)), np.int32)
        new[:, 0], new[:, 3:] = step, counts
        new[:, 1] = first_probe + self._random.integers(probes, size=count)
        new[:, 2] = first_row + self._random.integers(rows, size=count)
        listed = entries.content.entries
        listed.append(new)
        entries.content.fill = _filling(lambda: np.concatenate(listed))
        tally.content.fill = _filling(lambda: np.array([sum(map(len, listed))]))


def _filling(values: Callable[[], Array]) -> Callable[[Array], None]:
    def fill(copy: Array) -> None:
        start = values()[: len(copy)]
        copy[: len(start)] = start

    return fill

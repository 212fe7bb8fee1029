"""The unit of work, a *task*: a range of probes against a few blocks of segments."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.protocol import (
    NO_STOP,
    UNREACHABLE_KEY,
    Backend,
    Capacity,
    Request,
    mirrored,
)
from gpuiris.core.limits import check_hit_count
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.gallery import Gallery, Segment
from gpuiris.methods.base import Goal, Method, ProbeBatch, QueuedHits
from gpuiris.methods.sieve.costs import TASK_SEGMENTS

BATCH_PROBES = 2048
BATCH_BYTES = 1 << 23
BLOCK_SEGMENTS = 4  # a power of two
TASK_SECONDS = 10
MAX_TASK_SEGMENTS = 256

Search = Callable[[ProbeBatch, Sequence[Block]], QueuedHits]


def batch_size(gallery: Gallery, top: int | None = None) -> int:
    """A power of two, so that batches of a gallery's own records never cross a segment."""
    fitting = min(BATCH_BYTES // (2 * gallery.geometry.code_bytes), (1 << 20) // (top or 1))
    return min(BATCH_PROBES, gallery.manifest.segment_rows, 1 << max(fitting, 1).bit_length() - 1)


def prepared_bytes(gallery: Gallery) -> int:
    """About how much memory a probe's template takes in a backend, in all its forms."""
    return 5 * gallery.geometry.code_bytes


def _view(templates: Templates, rows: slice) -> Templates:
    """These rows of `templates`, with their counts of valid bits, and without a copy."""
    codes, masks = templates.codes[rows], templates.masks[rows]
    return Templates.counted(codes, masks, templates.columns, templates.valid_bits[rows])


@dataclass(frozen=True, eq=False)
class ProbeRange:
    """The probes numbered from `start` up to `stop`. Each finds the same in any range.

    Without `probes`, they are the gallery's own records of those enrolment numbers, and each
    meets only the records enrolled before it. The records in `set_aside` do not search, though
    later records are searched against them. `source` is all the probes that `probes` is cut from.
    With `probes`, the records from the enrolment number `before` on need not be searched.

    Only a runner sets the last two fields. A range with `chosen` holds just the probes of those
    numbers, and is searched exhaustively whatever the method. A range with `unindexed_apart`
    skips the probes that the method's index cannot serve, because a `chosen` range has them.
    """

    start: int
    stop: int
    probes: Templates | None = None
    set_aside: tuple[int, ...] = ()
    source: Templates | None = None
    before: int = NO_STOP
    chosen: Array | None = None
    unindexed_apart: bool = False

    def __len__(self) -> int:
        return self.stop - self.start if self.chosen is None else len(self.chosen)

    @property
    def numbers(self) -> Array:
        return np.arange(self.start, self.stop) if self.chosen is None else self.chosen

    def part(self, rows: slice) -> "ProbeRange":
        """The probes of these `rows`, which are counted from the range's first."""
        chosen = None if self.chosen is None else self.chosen[rows]
        return replace(
            self,
            start=self.start + rows.start if chosen is None else int(chosen[0]),
            stop=self.start + rows.stop if chosen is None else int(chosen[-1]) + 1,
            probes=None if self.probes is None else _view(self.probes, rows),
            source=None,
            chosen=chosen,
        )

    def parts(self, size: int) -> list["ProbeRange"]:
        """Consecutive ranges of up to `size` probes."""
        return [self.part(chunk) for chunk in chunks(len(self), size)]

    def only(self, rows: Array) -> "ProbeRange":
        """With the probes of these `rows`, in rising order, as the `chosen` ones."""
        probes = None if self.probes is None else self.probes[rows]
        return replace(self, probes=probes, source=None, chosen=self.numbers[rows])

    def stored_rows(self, gallery: Gallery) -> list[tuple[Segment, slice]]:
        """Each segment that holds any records of an unbroken range, and their rows in it."""
        size = gallery.manifest.segment_rows
        segments = map(gallery.segment, range(self.start // size, -(-self.stop // size)))
        return [
            (
                segment,
                slice(max(0, self.start - segment.first), min(size, self.stop - segment.first)),
            )
            for segment in segments
        ]

    def valid_bits(self, gallery: Gallery) -> Array:
        """Zero for a record that is set aside."""
        if self.probes is not None:
            return self.probes.valid_bits
        valid_bits = gallery.valid_bits(self.numbers)
        valid_bits[np.isin(self.numbers, self.set_aside)] = 0
        return valid_bits

    def request(self, gallery: Gallery, backend: Backend, goal: Goal, method: Method) -> Request:
        min_keys = goal.min_keys(len(self))
        if self.probes is not None:
            return Request(
                self.probes, goal.scoring, min_keys, np.full(len(self), self.before), goal.top
            )
        origin = None
        places = self.stored_rows(gallery) if self.chosen is None else []
        runs = [segment.templates(rows)[rows] for segment, rows in places]
        if len(runs) == 1:
            stored, position = runs[0], self.start // gallery.manifest.segment_rows
            neighbours = range(position - position % BLOCK_SEGMENTS, len(gallery.manifest.segments))
            blocks = blocks_of(gallery, backend, method, neighbours[:BLOCK_SEGMENTS])
            block = next(block for block in blocks if self.start < block.stop)
            origin = block, self.start - block.first
        else:
            stored = Templates.join(runs) if runs else gallery.templates(self.numbers)
        valid_bits = self.valid_bits(gallery)
        min_keys[valid_bits == 0] = UNREACHABLE_KEY
        probes = Templates.counted(stored.codes, stored.masks, stored.columns, valid_bits)
        # The later record searches, but the tables define the earlier one as the probe.
        return Request(probes, mirrored(goal.scoring), min_keys, self.numbers, origin=origin)

    def pairs(self, gallery: Gallery) -> int:
        if self.probes is not None:
            return len(self) * min(gallery.end, self.before)
        return (self.start + self.stop - 1) * len(self) // 2

    def segments(self, gallery: Gallery) -> range:
        """The segments that the probes meet, rounded up to a whole block."""
        every = range(len(gallery.manifest.segments))
        stop = self.stop if self.probes is None else self.before
        block_rows = BLOCK_SEGMENTS * gallery.manifest.segment_rows
        return every[: -(-stop // block_rows) * BLOCK_SEGMENTS]


def ranges_of_probes(
    gallery: Gallery,
    probes: Templates,
    top: int | None = None,
    start: int = 0,
    stop: int | None = None,
) -> list[ProbeRange]:
    """Probes that are not in the gallery, from `start` up to `stop`, cut into batches."""
    return [
        ProbeRange(chunk.start, chunk.stop, _view(probes, chunk), source=probes)
        for chunk in chunks(len(probes) if stop is None else stop, batch_size(gallery, top), start)
    ]


def joined_range(ranges: Sequence[ProbeRange]) -> ProbeRange:
    """Consecutive ranges of records, or of probes from one `source`, as one."""
    first, rows = ranges[0], slice(ranges[0].start, ranges[-1].stop)
    probes = first.probes if first.source is None else _view(first.source, rows)
    set_aside = tuple(number for each in ranges for number in each.set_aside)
    return replace(first, stop=rows.stop, probes=probes, set_aside=set_aside)


def ranges_of_records(
    gallery: Gallery, start: int = 0, set_aside: Array | None = None
) -> list[ProbeRange]:
    """The gallery's own records from `start` on, cut at the multiples of the batch size.

    `set_aside` lists, in order, the enrolment numbers that are not to search.
    """
    size = batch_size(gallery)
    edges = sorted({start, *range(-(-start // size) * size, gallery.end, size), gallery.end})
    aside = np.empty(0, np.int64) if set_aside is None else set_aside
    shares = np.split(aside, np.searchsorted(aside, edges))[1:-1]
    return [
        ProbeRange(first, stop, set_aside=tuple(share.tolist()))
        for (first, stop), share in zip(pairwise(edges), shares, strict=True)
    ]


@dataclass(frozen=True)
class Outcome:
    """What a search found, the `work` that it counted, and each probe's bit comparisons.

    `hits.gallery` holds enrolment numbers. Among a gallery's own records so does `hits.probe`,
    and it is the earlier of the two. `spent_bits` is not kept when outcomes are merged.
    """

    hits: Hits
    work: Counter[str]
    spent_bits: Array | None = None

    @classmethod
    def merge(cls, parts: Iterable["Outcome"], batch: ProbeRange, goal: Goal) -> "Outcome":
        """Join a batch's parts, in an order that does not depend on how the work was divided."""
        outcomes = list(parts)
        hits = Hits.join([outcome.hits for outcome in outcomes])
        check_hit_count(len(hits))
        if batch.probes is None:
            hits = hits.by_later_record()
        else:
            hits = hits.ranked(goal.scoring, goal.top)
        return cls(hits, sum((outcome.work for outcome in outcomes), Counter()))


def blocks_of(
    gallery: Gallery, backend: Backend, method: Method, segments: Sequence[int]
) -> list[Block]:
    """The segments in aligned runs, which are the same in every task and so can stay resident.

    A last segment that is not full is a block of its own, so an append replaces only that.
    """
    rows = gallery.manifest.segment_rows
    fitting = backend.capacity.block_bytes // (2 * rows * gallery.geometry.code_bytes)
    size = min(BLOCK_SEGMENTS, 1 << max(fitting, 1).bit_length() - 1)

    def block_name(index: int) -> tuple[int, int, bool]:
        position = segments[index]
        return position // size, position - index, position < gallery.end // rows

    return [
        method.block(gallery, backend, [gallery.segment(segments[index]) for index in indexes])
        for _, indexes in groupby(range(len(segments)), block_name)
    ]


def pairs_per_second(goal: Goal, method: Method, capacity: Capacity) -> float:
    """A rough rate, for sizing tasks."""
    bits = len(goal.scoring.shifts) * goal.scoring.geometry.bits
    return capacity.bits_per_second * (1 if method.exact else method.usual_speedup) / bits


def task_segments(
    gallery: Gallery, goal: Goal, method: Method, capacity: Capacity, probes: int
) -> int:
    """How many segments keep a backend busy for about `TASK_SECONDS`; whole blocks on a device."""
    if method.sifts:
        return TASK_SEGMENTS
    pairs = TASK_SECONDS * pairs_per_second(goal, method, capacity)
    count = min(MAX_TASK_SEGMENTS, int(pairs / (probes * gallery.manifest.segment_rows)))
    if count < BLOCK_SEGMENTS and not capacity.resident_bytes:
        return max(1, count)
    return max(1, count // BLOCK_SEGMENTS) * BLOCK_SEGMENTS


def queue_batch(
    gallery: Gallery,
    backend: Backend,
    goal: Goal,
    method: Method,
    probe_range: ProbeRange,
    segments: Sequence[int],
    search: Search,
) -> Callable[[], Outcome]:
    """Start to `search` the `segments` for a range of probes. The result waits for the outcome."""
    enrolled, blocks = probe_range.probes is None, blocks_of(gallery, backend, method, segments)
    request = probe_range.request(gallery, backend, goal, method)
    batch = ProbeBatch(gallery, backend, goal, request, enrolled, probe_range.unindexed_apart)
    if probe_range.chosen is None:  # others are counted with the range that they were chosen from
        batch.work["pairs"] = int(batch.rows_met(blocks).sum())
    queued = search(batch, blocks)

    def collect() -> Outcome:
        hits = queued()
        check_hit_count(len(hits))
        hits = hits[hits.gallery < request.stops[hits.probe]]
        if goal.top:
            hits = request.pruned(hits).ranked(goal.scoring, goal.top)
        hits = hits.renumbered(probe_range.numbers)
        return Outcome(hits.swapped() if enrolled else hits, batch.work, batch.spent_bits)

    return collect


def queue_search(
    gallery: Gallery,
    backend: Backend,
    goal: Goal,
    method: Method,
    probe_range: ProbeRange,
    segments: Sequence[int],
) -> Callable[[], Outcome]:
    search = method.queue if probe_range.chosen is None else ProbeBatch.scan
    return queue_batch(gallery, backend, goal, method, probe_range, segments, search)


def search_segments(
    gallery: Gallery,
    backend: Backend,
    goal: Goal,
    method: Method,
    probe_range: ProbeRange,
    segments: Sequence[int],
) -> Outcome:
    return queue_search(gallery, backend, goal, method, probe_range, segments)()

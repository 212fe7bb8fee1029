"""Regroups a search's batches for the backend at hand. No result depends on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuiris.backends.protocol import Capacity
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.search.setup import Setup
from gpuiris.search.sifting import range_probes
from gpuiris.search.tasks import ProbeRange, batch_size, joined_range, prepared_bytes

MAX_JOINED_PROBES = 1 << 16
MAX_STREAMED_PROBES = 1 << 18  # where the gallery passes through the device for each batch
MAX_JOINED_RANKS = 1 << 17  # probes times K, in a search for the top K
GATHERED_BATCHES = 64  # whose unindexed probes are searched together


def stays_resident(setup: Setup, capacity: Capacity) -> bool:
    """Whether a device has room for the whole gallery, with its index."""
    gallery = setup.gallery
    each = 2 * gallery.geometry.code_bytes + setup.method.index_bytes(gallery.geometry)
    return gallery.end * each <= capacity.resident_bytes


def joined(setup: Setup, batches: Sequence[ProbeRange], capacity: Capacity) -> list[ProbeRange]:
    """Batches as large as a device has room for. It finishes a small one faster than the host can
    queue the next, and a block that passes through it must serve many probes to repay its upload.
    """
    goal, gallery = setup.goal, setup.gallery
    if setup.method.sifts:
        count = sum(map(len, batches))
        ranges = max(1, -(-count // max(1, range_probes(setup.method, capacity))))
        # The ranges are made about equally long, since each one ranks all its rows again.
        return _joined_by(batches, lambda batch: (batch.start - batches[0].start) * ranges // count)
    each = prepared_bytes(gallery) + setup.method.probe_bytes(goal.scoring)
    resident = stays_resident(setup, capacity)
    most = min(
        MAX_JOINED_PROBES if resident else MAX_STREAMED_PROBES,
        capacity.batch_bytes // each,
        MAX_JOINED_RANKS // (goal.top or 1),
    )
    if not setup.method.queued or most <= batch_size(gallery, goal.top):
        return list(batches)
    size = 1 << most.bit_length() - 1
    if resident and any(batch.probes is None for batch in batches):
        # Within one segment, the records need not be sent again as probes.
        size = min(size, gallery.manifest.segment_rows)
    return _joined_by(batches, lambda batch: batch.start // size)


def _joined_by(batches: Sequence[ProbeRange], key: Callable[[ProbeRange], int]) -> list[ProbeRange]:
    """Neighbours with the same `key` become one."""
    runs: list[list[ProbeRange]] = []
    for batch in batches:
        last = runs[-1][-1] if runs else None
        follows = last is not None and last.stop == batch.start and last.source is batch.source
        joinable = batch.source is not None or batch.probes is None
        if follows and joinable and key(runs[-1][0]) == key(batch):
            runs[-1].append(batch)
        else:
            runs.append([batch])
    return [joined_range(run) for run in runs]


def with_unindexed_apart(
    setup: Setup, batches: Sequence[ProbeRange], capacity: Capacity
) -> list[ProbeRange]:
    """The batches, with the probes that the index cannot serve gathered in ranges before them.

    Those probes meet every stored template. Unless the templates stay on a device, they should be
    read once for many batches, and not for each.
    """
    gallery, method = setup.gallery, setup.method
    serves_all = not method.unindexed(np.ones(1, int))[0]  # even a probe with one valid bit
    if len(batches) < 2 or serves_all or method.sifts or stays_resident(setup, capacity):
        return list(batches)
    planned = []
    for chunk in chunks(len(batches), GATHERED_BATCHES):
        group = batches[chunk]
        unindexed = [np.flatnonzero(method.unindexed(batch.valid_bits(gallery))) for batch in group]
        numbers = np.concatenate(
            [b.numbers[rows] for b, rows in zip(group, unindexed, strict=True)]
        )
        given = [b.probes[rows] for b, rows in zip(group, unindexed, strict=True) if b.probes]
        probes = Templates.join(given) if given else None
        gathered = ProbeRange(group[0].start, group[-1].stop, probes, chosen=numbers)
        planned += gathered.parts(max(map(len, group)))
        planned += [replace(batch, unindexed_apart=True) for batch in group]
    return planned


def short_of_top(setup: Setup, batch: ProbeRange, offered: Array) -> ProbeRange | None:
    """The probes for which an index offered fewer than K records. `offered` has a probe's number
    for each hit."""
    if not setup.goal.top or setup.method.exact or batch.probes is None:
        return None
    counts = np.bincount(offered - batch.start, minlength=len(batch))
    wanted = min(setup.goal.top, len(setup.gallery))
    short = np.flatnonzero((counts < wanted) & (batch.probes.valid_bits > 0))
    if not len(short):
        return None
    return ProbeRange(batch.start, batch.stop, batch.probes[short], chosen=batch.start + short)

"""A batch of probes on the device, and the exact scores that every search ends in."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpuiris.backends.blocks import Block, Part, parts_of, split_by_part
from gpuiris.backends.cuda.card import Card
from gpuiris.backends.cuda.device import WARP, Long, OnDevice
from gpuiris.backends.cuda.memory import (
    TILE_ROWS,
    Claim,
    DeviceTemplates,
    row_words,
    template_bytes,
)
from gpuiris.backends.cuda.steps import Launch, QueuedSteps, Step
from gpuiris.backends.protocol import Request
from gpuiris.core.limits import HitTally
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.core.threads import parallel

HIT_WIDTH = 6
BUCKETS_PER_TOP = 4
# Where more than this share of a block's rows is scored, all its templates are made resident.
LOADED_FROM = 1 / 64
GATHERED_BYTES = 1 << 24  # at a time, so that the host's memory for them is used again
GATHERED_ROWS = 1024  # by one thread at a time


class DeviceProbes:
    """A request's probes, min keys and stops, and the probes extended as in kernels/scores.cu."""

    def __init__(self, card: Card, request: Request) -> None:
        self.card, self.request, device = card, request, card.device
        scoring, count = request.scoring, len(request.probes)
        self.geometry = geometry = scoring.geometry
        self.templates = self._resident_probes() or DeviceTemplates.upload(device, [request.probes])
        self.min_keys = device.upload(request.min_keys, np.int64)
        self.stops = device.upload(request.stops, np.int64)
        words = row_words(geometry) + 2 * scoring.max_shift // 32 + 1
        extended = device.empty((count, geometry.rows, words, 2), np.uint32)
        rows = (self.templates.codes, self.templates.masks, count * geometry.rows, geometry.columns)
        device.launch("scores.extend", extended.size // 2, *rows, scoring.max_shift, extended)
        self.extended = (extended, geometry.rows, row_words(geometry), scoring.max_shift)

    def _resident_probes(self) -> DeviceTemplates | None:
        if not self.request.origin:
            return None
        (block, start), memory = self.request.origin, self.card.memory
        if not memory.would_hold(
            Claim.TEMPLATES, block, len(block) * template_bytes(self.geometry)
        ):
            return None
        probes = self.request.probes
        rows = memory.templates(block, self.geometry).rows(start, start + len(probes))
        # The request may give a probe no valid bits, to keep it from searching.
        valid_bits = self.card.device.upload_joined([probes.valid_bits], spare=TILE_ROWS)
        return rows._replace(valid_bits=valid_bits)

    def scorer(self, rows: DeviceTemplates, first: int, keys: "MinKeys") -> tuple[Any, ...]:
        """The arguments for SCORER_PARAMETERS of kernels/scores.cu, other than the results."""
        scoring = self.request.scoring
        winning_sign = int(scoring.shifts[1]) if scoring.max_shift else 1
        rule = (
            scoring.normalised,
            winning_sign,
            keys.values,
            self.stops,
            keys.buckets,
            keys.bucket_count,
        )
        return (*self.extended, *rule, rows.codes, rows.masks, Long(first))

    def queue_hits(
        self, steps: Sequence[Step], launch: Launch, keys: "MinKeys", whole_rows: bool = False
    ) -> Callable[[], Hits]:
        """Launch steps whose kernels list hits. The result waits for those hits."""
        pairs = sum(step.probe_count * step.row_count for step in steps)
        capacity = max(1, min(pairs, self.card.entry_capacity(HIT_WIDTH)))
        expected = 1024 + 2 * (self.request.top or 1) * len(self.request.probes)
        select = keys.keep_best if keys.bucket_count else None
        queued = QueuedSteps(
            self.card.device, steps, launch, HIT_WIDTH, capacity, expected, select, whole_rows
        )
        return lambda: HitTally().joined(Hits.of(*columns) for columns in queued.collect())

    def score(self, blocks: Sequence[Block], pairs: Array) -> Hits:
        """On the current stream, so the host does not wait for what else is queued."""
        size = min(self.card.entry_capacity(HIT_WIDTH), 1 << 22)
        parts = (self._score(blocks, pairs[:, chunk]) for chunk in chunks(pairs.shape[1], size))
        return HitTally().joined(parts)

    def _sources(self, blocks: Sequence[Block], numbers: Array) -> Iterable[tuple[Any, ...]]:
        """Where the records `numbers` are on the device. Each item is some templates, the indexes
        into `numbers` of the records that they hold, and those records' rows in them."""
        memory, size, gathered = self.card.memory, template_bytes(self.geometry), []
        for block, indexes in split_by_part(blocks, numbers):
            many = len(indexes) > LOADED_FROM * len(block)
            if memory.holds(Claim.TEMPLATES, block) or (
                many and memory.would_hold(Claim.TEMPLATES, block, len(block) * size)
            ):
                yield (
                    memory.templates(block, self.geometry),
                    indexes,
                    numbers[indexes] - block.first,
                )
            else:
                gathered.append(indexes)
        if gathered:
            yield from self._gathered(parts_of(blocks), numbers, np.concatenate(gathered))

    def _gathered(
        self, parts: Sequence[Part], numbers: Array, indexes: Array
    ) -> Iterable[tuple[Any, ...]]:
        """As `_sources`, for the `indexes` whose blocks are not resident. Only the records that
        they name are read and uploaded."""
        indexes = indexes[np.argsort(numbers[indexes])]
        size = max(1, min(GATHERED_BYTES, self.card.pass_bytes) // template_bytes(self.geometry))

        def read(job: tuple[Part, Array]) -> Templates:
            part, rows = job
            stored = part.templates(rows)[rows]
            return Templates.counted(
                stored.codes, stored.masks, stored.columns, part.valid_bits[rows]
            )

        for chunk in chunks(len(indexes), size):
            distinct, rows = np.unique(numbers[indexes[chunk]], return_inverse=True)
            jobs = [
                (part, distinct[within[piece]] - part.first)
                for part, within in split_by_part(parts, distinct)
                for piece in chunks(len(within), GATHERED_ROWS)
            ]
            yield (
                DeviceTemplates.upload(self.card.device, parallel(read, jobs)),
                indexes[chunk],
                rows,
            )

    def _score(self, blocks: Sequence[Block], pairs: Array) -> Hits:
        device, count = self.card.device, pairs.shape[1]
        # Each pair has its own entry, so the results need no count and come in one copy.
        results, order, done = device.empty((count, 3), np.int32), [], 0
        keys = MinKeys(self, ranked=False)
        for rows, indexes, row_numbers in self._sources(blocks, pairs[1]):
            listed = device.upload(np.stack([pairs[0, indexes], row_numbers], axis=1), np.int32)
            arguments = (*self.scorer(rows, 0, keys), listed, len(indexes), results[done:])
            device.launch("scores.score_pairs", WARP * len(indexes), *arguments)
            order.append(indexes)
            done += len(indexes)
        counts = device.download(results)
        kept = np.flatnonzero(counts[:, 1])
        return Hits.of(*pairs[:, np.concatenate(order)[kept]], *counts[kept].T)


class MinKeys:
    """The probes' min keys in one search. If it is `ranked` and asks for the top K, they rise as
    hits are found, on the device."""

    def __init__(self, probes: DeviceProbes, ranked: bool = True) -> None:
        self._request, self._device = request, device = probes.request, probes.card.device
        self.bucket_count = BUCKETS_PER_TOP * request.top if ranked and request.top else 0
        # Without ranking, kernels ignore the buckets, and any array of that type will do for them.
        self.values, self.buckets = probes.min_keys, probes.min_keys
        if self.bucket_count:
            self.values = device.upload(request.min_keys, np.int64)
            self.buckets = device.zeros((len(request.probes), self.bucket_count), np.int64)

    def raise_for(self, step: Step) -> None:
        """Call this on the queue, after the step."""
        if self.bucket_count:
            probes = (step.probes.start, step.probe_count, self._request.top)
            arguments = (self.buckets, self.bucket_count, *probes, Long(self._request.kept_key))
            self._device.launch(
                "scores.raise_min_keys", WARP * step.probe_count, *arguments, self.values
            )

    def keep_best(self, hits: OnDevice, tally: OnDevice) -> tuple[OnDevice, OnDevice]:
        device = self._device
        kept, count = device.empty(hits.shape, np.int32), device.zeros(1, np.int32)
        arguments = (
            hits,
            tally,
            len(hits),
            self._request.scoring.normalised,
            self.values,
            kept,
            count,
        )
        device.launch("scores.keep_best", min(len(hits), 1024 * device.processors), *arguments)
        return kept, count

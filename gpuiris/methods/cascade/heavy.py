"""Gallery rows whose masks are too heavy to screen. They are gathered, and searched exactly."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpuiris.backends.blocks import Block, Part
from gpuiris.backends.protocol import Request, mirrored
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Rows, Templates
from gpuiris.gallery.store import fingerprint
from gpuiris.methods.base import ProbeBatch, QueuedHits


class HeavyRows:
    """The blocks' heavy rows, as one part that is numbered from zero. They are read only when
    they are asked for, so not at all where a backend still holds them."""

    first = 0

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._rows: list[tuple[Part, Array]] = [
            (part, block.index_of(part).read("heavy")) for block in blocks for part in block.parts
        ]
        self.numbers = np.concatenate([rows + part.first for part, rows in self._rows])
        lasting = all(block.lasting for block in blocks)
        content = [blocks[0].index_name, [block.key for block in blocks]]
        self.digest = fingerprint(content) if lasting else None

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def _gathered(self) -> Templates:
        return Templates.join(
            [part.templates(rows)[rows] for part, rows in self._rows if len(rows)]
        )

    @property
    def valid_bits(self) -> Array:
        return self._gathered.valid_bits

    def templates(self, rows: Rows = slice(None)) -> Templates:
        return self._gathered


def scan_heavy_rows(batch: ProbeBatch, blocks: Sequence[Block], screened: Array) -> QueuedHits:
    """Search them with the `screened` probes."""
    request, heavy = batch.request, HeavyRows(blocks)
    met = np.searchsorted(heavy.numbers, request.stops)
    if not met[-1]:
        return lambda: Hits.join([])
    batch.spend_on_scores(met * screened)
    # The side that is rotated costs far more to prepare, so that should be the smaller one.
    exchanged = not request.top and met[-1] < len(batch.probes)
    if exchanged:
        min_keys = np.full(met[-1], request.min_keys.min())
        as_probes = Request.of(heavy.templates()[: met[-1]], mirrored(request.scoring), min_keys)
        queued = batch.backend.prepare(as_probes).scan([batch.prepared.as_block()])
    else:
        prepared = (
            batch.backend.prepare(replace(request, stops=met)) if batch.enrolled else batch.prepared
        )
        queued = prepared.scan([Block([heavy], blocks[0].search)])

    def collect() -> Hits:
        hits = queued().hits.swapped() if exchanged else queued().hits
        return hits[screened[hits.probe]].renumbered(gallery=heavy.numbers)

    return collect

"""Multi-collision search, after Hao, Daugman and Zielinski (2008).

A template's bits spell many short keys, each with a table of its own. Captures of one eye share
several keys, and impostors hardly ever do. The tables are one sparse matrix of key values by
templates, so a sparse product counts the collisions of a whole batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.blocks import Index
from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.core.threads import parallel
from gpuiris.formats.texture import correlations
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal, Options
from gpuiris.methods.shortlist import Shortlist, stepped_shifts

SAMPLE = 256
RELIABLE_SHARE = 0.6  # of the positions, those that are masked least
SMOOTH = 0.6  # the correlation of neighbouring columns from which every second shift is enough


def choose_positions(templates: Templates, keys: int, bits: int) -> Array:
    """(2, bits, keys) rows and columns. Each bit of a key comes from another sector of the eye."""
    sample = templates[:: len(templates) // min(SAMPLE, 8 * templates.geometry.chunk_rows) + 1]
    random, valid = np.random.default_rng(0), sample.unpack()[1].sum(axis=0).T.ravel()
    order = np.lexsort((random.random(len(valid)), -valid))
    reliable = np.sort(order[: int(RELIABLE_SHARE * len(valid)) + 1])
    sectors = np.array_split(np.resize(reliable, max(bits, len(reliable))), bits)
    positions = np.array([np.resize(random.permutation(sector), keys) for sector in sectors])
    return np.array(np.divmod(positions, templates.geometry.rows)[::-1])


def key_values(templates: Templates, positions: Array, shifts: Array, enrolled: bool) -> Array:
    """(N, shifts, keys) table slots: each key's value, plus the start of that key's table.

    Masked bits are coin flips, so that an encoder's zeros under the eyelids do not collide. All
    probes get the same flips, so a probe's result does not depend on its batch.
    """
    (bits, keys), geometry = positions.shape[1:], templates.geometry
    values = np.empty((len(templates), len(shifts), keys), np.int32)
    rotated_positions = (
        positions[0] * geometry.columns + (positions[1] - shifts[:, None, None]) % geometry.columns
    )
    for chunk in chunks(len(templates), geometry.chunk_rows):
        templates_chunk = templates[chunk]
        seed, shape = (
            (chunk.start + 1, templates_chunk.codes.shape)
            if enrolled
            else (0, templates_chunk.codes.shape[1:])
        )
        noise = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
        filled = np.unpackbits(
            templates_chunk.codes & templates_chunk.masks | noise & ~templates_chunk.masks,
            axis=-1,
            count=geometry.columns,
        )
        by_position = np.ascontiguousarray(filled.reshape(len(templates_chunk), -1).T)
        key_bits = sum(
            by_position[rotated_positions[:, bit]] * np.uint16(1 << bit) for bit in range(bits)
        )
        values[chunk] = np.moveaxis(np.asarray(key_bits), -1, 0) + (np.arange(keys) << bits)
    return values


@dataclass(frozen=True)
class Beacon(Shortlist):
    """A template is listed if `collisions` of its `keys`, each of `bits` bits, equal the probe's
    at one shift. Every `step`-th shift is tried."""

    name = "beacon"
    parameter, widest = "collisions", 0
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "collisions": (widest, 1024),
        "keys": (1, 1024),
        "bits": (1, 16),
        "step": (1, 64),
    }

    collisions: int = 3
    keys: int = 256
    bits: int = 12
    step: int = 1

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        smooth = correlations(gallery.sample(SAMPLE))[0] > SMOOTH
        return super().fit(gallery, backend, goal, {"step": 2 if smooth else 1, **options})

    @property
    def index_settings(self) -> Any:
        return self.keys, self.bits

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        """`rows[starts[slot] : starts[slot + 1]]` are the templates with a key in that slot."""
        positions = choose_positions(templates, self.keys, self.bits)
        values = key_values(templates, positions, np.zeros(1, int), enrolled=True)[:, 0]
        counts = np.bincount(values.ravel(), minlength=self.keys << self.bits)
        key_bits = (values.T & (1 << self.bits) - 1).astype(np.uint16, order="C")
        rows = np.argsort(key_bits, axis=1, kind="stable")
        starts = np.concatenate([[0], counts.cumsum()])
        return {
            "positions": positions,
            "starts": starts.astype(np.int32),
            "rows": rows.astype(np.int32),
        }

    def shortlist(
        self, probes: Templates, scoring: Scoring, index: Index
    ) -> tuple[Array, Array | int]:
        from scipy.sparse import csr_array

        positions, starts, rows = map(index.read, ("positions", "starts", "rows"))
        shifts, size = stepped_shifts(scoring, self.step), rows.shape[1]
        values = key_values(probes, positions, shifts, enrolled=False)
        ones = np.ones(rows.size, np.int16)
        tables = csr_array((ones, rows.ravel(), starts), (len(starts) - 1, size))
        listed = np.full((len(probes), size), self.collisions == 0)

        def collide(chunk: slice) -> None:
            probe_keys = values[chunk].ravel()
            ends = np.arange(0, len(probe_keys) + 1, self.keys, dtype=np.int32)
            asked = csr_array(
                (np.ones(len(probe_keys), np.int16), probe_keys, ends),
                (len(ends) - 1, len(starts) - 1),
            )
            counts = asked @ tables
            enough = np.flatnonzero(counts.data >= self.collisions)
            query = np.searchsorted(counts.indptr, enough, "right") - 1
            listed[chunk.start + query // len(shifts), counts.indices[enough]] = True

        parallel(collide, chunks(len(probes), max(1, (1 << 20) // size)))
        return listed, 32 * (starts[values + 1] - starts[values]).sum(axis=(1, 2))

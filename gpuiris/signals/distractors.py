"""Any number of templates with the texture of real ones, which match none of them.

Random bits would flatter every index. So a distractor's code is spliced from sectors of real
codes, each inverted or not, and its mask is a real mask. A sector is always put at least a quarter
turn from where it was cut. No search shifts that far, so a distractor is an impostor even to the
eyes that it was made from.
"""

from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.core.threads import parallel

SECTORS = 8
MAX_DONOR_BITS = 1 << 26
TRIES = 4  # for each sector, of which the least masked is taken
CHUNK_ROWS = 4096


class _Donors:
    """Real templates, arranged so that a sector starting at any column is quick to cut."""

    def __init__(self, templates: Templates) -> None:
        self.count, self.columns = len(templates), templates.columns
        codes, masks = templates.unpack()
        # Each row is followed by a copy of itself and two more bytes, so that a sector may start
        # at any column and run past the last.
        again = (0, self.columns + 16)
        packed = np.packbits(np.pad(codes, ((0, 0), (0, 0), again), "wrap"), axis=-1)
        self._bytes = np.ascontiguousarray(packed.transpose(0, 2, 1))  # (donor, byte, row)
        valid_in_column = np.pad(masks.sum(axis=1, dtype=np.int32), ((0, 0), again), "wrap")
        self._valid_before = valid_in_column.cumsum(axis=1, dtype=np.int32) - valid_in_column

    def sectors(self, first: int, stop: int, count: int, random: np.random.Generator) -> Array:
        """(count, rows, stop - first) packed bits, for the bytes `first` to `stop` of each row."""
        width, columns = stop - first, self.columns
        donor = random.integers(self.count, size=(TRIES, count))
        offset = random.integers(columns // 4, 3 * columns // 4, (TRIES, count), endpoint=True)
        start = (8 * first + offset) % columns
        # Masked bits hold eyelid or zeros, and the distractor's mask may not hide them. So take
        # the try with the most valid bits.
        valid = self._valid_before[donor, start + 8 * width] - self._valid_before[donor, start]
        best = valid.argmax(axis=0), np.arange(count)
        byte, bit = np.divmod(start[best], 8)
        cut = sliding_window_view(self._bytes, width + 1, axis=1)[donor[best], byte]
        bit = bit.astype(np.uint8)[:, None, None]
        aligned = (cut[..., :-1] << bit) | (cut[..., 1:] >> (8 - bit))
        sectors: Array = aligned ^ (0xFF * random.integers(2, size=(count, 1, 1), dtype=np.uint8))
        return sectors


def splice(real: Templates, count: int, seed: int = 0) -> Templates:
    """`count` distractors made from `real`. The same seed gives the same ones."""
    geometry, random = real.geometry, np.random.default_rng(seed)
    usable = np.flatnonzero(real.valid_bits)
    if not len(usable):
        raise InputError("There is no usable template to make distractors from.")
    donors = _Donors(real[random.permutation(usable)[: MAX_DONOR_BITS // geometry.bits]])
    edges = np.unique(np.linspace(0, geometry.row_bytes, SECTORS + 1).astype(int)).tolist()
    codes = np.empty((count, geometry.rows, geometry.row_bytes), np.uint8)

    def fill(chunk: slice) -> None:
        chunk_random = np.random.default_rng([seed, 1, chunk.start])
        for first, stop in pairwise(edges):
            sectors = donors.sectors(first, stop, chunk.stop - chunk.start, chunk_random)
            codes[chunk, :, first:stop] = sectors

    parallel(fill, chunks(count, CHUNK_ROWS))
    codes[..., -1] &= np.packbits(np.ones(geometry.columns, bool))[-1]  # clears the padding
    return Templates(codes, real.masks[random.choice(usable, count)], geometry.columns)

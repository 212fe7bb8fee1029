"""Large galleries with the texture of a few source templates, made quickly."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Templates, chunks
from gpuiris.core.threads import parallel
from gpuiris.gallery.writer import writing

SECTORS = 8
SPLICED_AT_ONCE = 1 << 18


def write_gallery(folder: Path, sources: Templates, count: int) -> None:
    """The sources, then impostors spliced from them, without the checks of an enrolment."""
    with writing(folder, create=True) as writer:
        for chunk in [slice(0, len(sources)), *chunks(count, SPLICED_AT_ONCE, len(sources))]:
            size = chunk.stop - chunk.start
            templates = spliced(sources, size, chunk.start) if chunk.start else sources
            ids = np.arange(chunk.start, chunk.stop).astype("S10")
            writer.append(Records(templates, replace(Labels.blank(size), ids=ids)), "spliced")
        writer.commit()


def spliced(sources: Templates, count: int, seed: int) -> Templates:
    """Impostors. Each eighth of a code is from anywhere in a random source, and may be inverted.
    Each mask is a source's. The columns must be a multiple of 64."""
    rows, row_bytes = sources.codes.shape[1:]
    width = row_bytes // SECTORS
    # Each source gives its eight sectors at each of eight rotations, and their inverses.
    rotated = np.concatenate([sources.rotated(shift).codes for shift in range(0, 8 * width, width)])
    sectors = (
        rotated.reshape(-1, rows, SECTORS, width).transpose(0, 2, 1, 3).reshape(-1, rows, width)
    )
    sectors = np.concatenate([sectors, ~sectors]).view(f"V{width}")[..., 0]
    codes = np.empty((count, rows, row_bytes), np.uint8)
    masks = np.empty_like(codes)

    def fill(chunk: slice) -> None:
        random, size = np.random.default_rng([seed, chunk.start]), chunk.stop - chunk.start
        chosen = sectors[random.integers(len(sectors), size=(size, SECTORS))]
        codes[chunk].view(sectors.dtype)[...] = chosen.swapaxes(1, 2)
        masks[chunk] = sources.masks[random.integers(len(sources), size=size)]

    parallel(fill, chunks(count, 4096))
    return Templates(codes, masks, sources.columns)

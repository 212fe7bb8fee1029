"""Explains one pair of templates."""

from typing import Any

import numpy as np

from gpuiris.backends import choose
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.scores import NO_MIN_KEY
from gpuiris.core.templates import Array, Templates
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, read_records
from gpuiris.gallery import Gallery
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, opened

PICTURE_ROWS, PICTURE_COLUMNS = 5, 64


def _agreement(probe: Templates, other: Templates, shift: int) -> tuple[Array, Array]:
    (code, mask), (their_code, their_mask) = probe.rotated(shift).unpack(), other.unpack()
    return ((code == their_code) & mask & their_mask)[0], (mask & their_mask)[0]


def picture(probe: Templates, other: Templates, shift: int) -> list[str]:
    """One aligned pair in coarse cells: the tenths of valid bits that agree, or "-" if most are
    masked. A cell tells nothing of either code's own bits."""
    agreeing, valid = _agreement(probe, other, shift)
    sums = np.array([agreeing, valid, np.ones_like(valid)], np.int32)
    for axis, cells in ((1, PICTURE_ROWS), (2, PICTURE_COLUMNS)):
        size = sums.shape[axis]
        sums = np.add.reduceat(sums, np.unique(np.arange(cells) * size // cells), axis)
    tenths = np.minimum(10 * sums[0] // np.maximum(sums[1], 1), 9).astype(str)
    return ["".join(row) for row in np.where(4 * sums[1] < sums[2], "-", tenths)]


def _enrolled(gallery: Gallery, names: list[str]) -> Templates:
    ids = gallery.labels().ids
    numbers = [np.flatnonzero((ids == name.encode()) & (ids != b"")) for name in names]
    for name, found in zip(names, numbers, strict=True):
        if not len(found):
            raise InputError(f"{gallery.path} has no record {name!r}.")
    return gallery.templates(np.concatenate(numbers))


def _given(probe: Input, other: Input, format: str | None) -> Templates:
    own, theirs = (
        read_records([item], InputOptions(format), most=1).templates for item in (probe, other)
    )
    if len(own) + len(theirs) != 2 or own.geometry != theirs.geometry:
        raise InputError("Give two inputs of one template each, and of one geometry.")
    return Templates.join([own, theirs])


def compare(
    probe: Input,
    other: Input,
    gallery: PathLike | Gallery | None = None,
    format: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Two inputs of one template each; or two ids in `gallery`, judged at its threshold."""
    chosen = Settings.from_keywords(**settings)
    threshold = chosen.threshold
    if gallery is None:
        pair = _given(probe, other, format)
    else:
        pair = _enrolled(opened(gallery), [str(probe), str(other)])
        threshold = Setup.make(opened(gallery), chosen).threshold.value
    scoring = chosen.scoring(pair.geometry)
    hits = choose("numpy")[0].score_pairs(
        pair, pair, np.array([[0], [1]]), scoring, np.full(2, NO_MIN_KEY)
    )
    if not len(hits):
        return {"score": None, "threshold": threshold, "match": False}
    counts = {s: _agreement(pair[:1], pair[1:], s) for s in sorted(scoring.shifts.tolist())}
    return {
        **{name: column.item() for name, column in hits.described(scoring).items()},
        "threshold": threshold,
        "match": None
        if threshold is None
        else bool(hits.rank_key(scoring)[0] >= scoring.min_key(threshold)),
        "by_shift": {
            shift: float(scoring.score((valid & ~agreeing).sum(), valid.sum()))
            for shift, (agreeing, valid) in counts.items()
            if valid.any()
        },
        "picture": picture(pair[:1], pair[1:], int(hits.shift[0])),
    }

"""What the review pages are made from. `dedup` and `admit` both supply it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table

BINS = 50


@dataclass(frozen=True)
class PairsPiece:
    """Pairs of subjects: the duplicates, the doubtful pairs, and those that have been cleared.

    `table` has the columns of `doubtful.csv`, in which `doubt` may be empty and `mark` is same,
    different, unsure, disputed or empty. It also has these:

    - `other_shift`: the shift of the other eyes;
    - `cluster`: the number, as in `clusters.csv`, of the cluster that the pair helps to link; or
      0 for a pair that links nothing, being doubted or cleared;
    - `contradicted`: the pair is marked different, and other pairs still join its subjects;
    - `note`: the reviewers' notes, and for `admit` how the eye was presented.

    `draw(rows)` gives two sets of `linkage.pictures.pictures` for those rows: of the matching
    eyes and of the other eyes. It reads templates, so ask only for the rows that are shown.
    """

    table: Table
    draw: Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class ReviewContent:
    """`gallery` and `run` are paths, and `token` is unique to the run. `command` is its verb.

    Each function starts a new pass, in pieces of bounded size. `records` has `id` and `subject`
    for every record of the subjects in `pairs`. `inconclusive` has `id`, `subject` and `reason`,
    and `conflicts` the columns of `conflicts.csv`. `histogram` counts the matching pairs of
    templates within and across subjects, in 50 bins of scores from 0 to 0.5.
    """

    command: str
    gallery: str
    run: str
    token: str
    summary: dict[str, Any]
    pairs: Callable[[], Iterable[PairsPiece]]
    records: Callable[[], Iterable[Table]]
    inconclusive: Callable[[], Iterable[Table]]
    conflicts: Callable[[], Iterable[Table]]
    histogram: Array


def score_histogram(scores: Array, across_subjects: Array) -> Array:
    """The `histogram` of some matching pairs."""
    bins = np.minimum((scores * 2 * BINS).astype(int), BINS - 1)
    return np.bincount(bins + BINS * across_subjects, minlength=2 * BINS).reshape(2, BINS)

"""What the review pages are made from. `dedup`, `admit` and `cases` supply it.

Two people may have one name, so a subject is a name and an `application`: its number in the
register, from 1, or 0 for a subject that has none.
"""

import json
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
    different, unsure, disputed, reopened or empty. A reopened pair was marked different, and its
    match has since become stronger. The table also has these:

    - `application_a`, `application_b`;
    - `other_shift`: the shift of the other eyes;
    - `other_unusable`: one of the other eyes is unusable, so their score shows nothing;
    - `presented`: how the matching eye was presented, such as "mirrored"; empty if upright;
    - `evidence`: text that stands for what the reviewer is shown, and is saved with each mark;
    - `cluster`: the number, as in `clusters.csv`, of the cluster that the pair helps to link; or
      0 for a pair that links nothing, being doubted or cleared;
    - `contradicted`: the pair is marked different, and other pairs still join its subjects;
    - `note`: the reviewers' notes;
    - `history`: the `history_text` of the pair's marks; empty if it has never had one.

    `draw(rows)` gives two sets of `evidence.pictures.pictures` for those rows: of the matching
    eyes and of the other eyes. It reads templates, so ask only for the rows that are shown.
    """

    table: Table
    draw: Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class ReviewContent:
    """`gallery` and `run` are paths, and `command` is dedup, admit or cases.

    A browser keeps unsaved marks under the `token`, so pages that replace others keep theirs.
    `summary` has `threshold`, `settings` and `counts`, and `dry_run` if no marks can be applied.

    Each function starts a new pass, in pieces of bounded size:

    - `records` has `id`, `subject` and `application` for every record of the subjects in `pairs`;
    - `held` has `subject`, `application`, `decision`, `candidate`, `reason`, `advice` and
      `applied` (a time, as text) for every applicant who is held;
    - `inconclusive` has `id`, `subject` and `reason`;
    - `conflicts` has the columns of `conflicts.csv`.

    `histogram` counts the matching pairs of templates within and across subjects, in 50 bins of
    scores from 0 to 0.5.
    """

    command: str
    gallery: str
    run: str
    token: str
    summary: dict[str, Any]
    pairs: Callable[[], Iterable[PairsPiece]]
    records: Callable[[], Iterable[Table]]
    held: Callable[[], Iterable[Table]]
    inconclusive: Callable[[], Iterable[Table]]
    conflicts: Callable[[], Iterable[Table]]
    histogram: Array


def history_text(marks: Iterable[tuple[str, str, float, float]]) -> str:
    """Every mark on one pair, withdrawn or not, in the order in which they count.

    Each is a reviewer, a mark, the time from which it counts, and the time that it was saved with.
    These are in seconds since 1970, and differ where a reviewer's clock is fast.
    """
    return json.dumps(
        [(*mark, round(1000 * time), round(1000 * own)) for *mark, time, own in marks]
    )


def score_histogram(scores: Array, across_subjects: Array) -> Array:
    """The `histogram` of some matching pairs."""
    bins = np.minimum((scores * 2 * BINS).astype(int), BINS - 1)
    return np.bincount(bins + BINS * across_subjects, minlength=2 * BINS).reshape(2, BINS)

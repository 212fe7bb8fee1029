"""Eyes whose records do not all match: two people under one subject, or a bad capture."""

from collections.abc import Callable, Iterable

import numpy as np

from gpuiris.core.records import EYE_NAMES
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.linkage.groups import Groups
from gpuiris.linkage.subjects import Subjects
from gpuiris.search.rescoring import score_records
from gpuiris.search.setup import Setup

MAX_RECHECKED = 256  # records of one eye; a larger set is a placeholder, not a person


def _in_split_eyes(numbers: Array, subjects: Subjects, matching: Groups) -> Array:
    """Those of the records, in order of eye, whose eye's records fall into several groups."""
    numbers = numbers[np.lexsort((numbers, subjects.eye_of(numbers)))]
    eye = subjects.eye_of(numbers)
    split = (np.diff(eye) == 0) & (np.diff(matching.of(numbers)) != 0)
    return numbers[np.isin(eye, eye[1:][split])]


def _link_missed_pairs(setup: Setup, numbers: Array, subjects: Subjects, matching: Groups) -> None:
    """A pair that an index missed is no conflict, so score each eye's unlinked pairs exactly."""
    eye = subjects.eye_of(numbers)
    sizes = np.searchsorted(eye, eye, "right") - np.searchsorted(eye, eye)
    numbers, eye = numbers[sizes <= MAX_RECHECKED], eye[sizes <= MAX_RECHECKED]
    for gap in range(1, min(MAX_RECHECKED, sizes.max(initial=0))):
        group = matching.of(numbers)
        unlinked = np.flatnonzero((eye[gap:] == eye[:-gap]) & (group[gap:] != group[:-gap]))
        one, other = numbers[unlinked], numbers[unlinked + gap]
        found = score_records(setup, one, other, setup.goal.min_key).probe
        matching.link(one[found], other[found])


def find_conflicts(
    setup: Setup, subjects: Subjects, pairs: Iterable[Hits], usable: Callable[[Array], Array]
) -> tuple[Table, int]:
    """The rows of `conflicts.csv`, and the number of eyes in it. Only `usable` records count."""
    matching = Groups()
    for hits in pairs:
        same_eye = hits[subjects.eye_of(hits.probe) == subjects.eye_of(hits.gallery)]
        matching.link(same_eye.probe, same_eye.gallery)
    split = [
        _in_split_eyes(numbers[(subjects.eyes[numbers] > 0) & usable(numbers)], subjects, matching)
        for numbers in subjects.buckets()
    ]
    numbers = _in_split_eyes(np.concatenate(split), subjects, matching)
    # Even an exact run may have taken over its older pairs from one with an index.
    _link_missed_pairs(setup, numbers, subjects, matching)
    numbers = _in_split_eyes(numbers, subjects, matching)

    eye, group = subjects.eye_of(numbers), matching.of(numbers)
    order = np.lexsort((group, eye))
    groups_so_far = (np.diff(group[order], prepend=-1) != 0).cumsum()
    labels = setup.gallery.labels(numbers[order])
    table = Table(
        subject=labels.subjects,
        eye=EYE_NAMES[labels.eyes],
        id=labels.ids,
        group=groups_so_far - groups_so_far[np.searchsorted(eye, eye)] + 1,
    )
    return table, len(np.unique(eye))

"""Eyes whose records do not all match: two people under one subject, or a bad capture."""

from collections.abc import Callable, Iterable

import numpy as np

from gpuiris.core.records import EYE_NAMES
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.linkage.evidence.groups import Groups
from gpuiris.linkage.evidence.subjects import Subjects
from gpuiris.search.rescoring import score_records
from gpuiris.search.setup import Setup

MAX_RECHECKED = 256  # records of one eye; a larger set is a placeholder, not a person


def _in_too_many_groups(numbers: Array, keys: Array, matching: Groups, most: int) -> Array:
    """Those of the records, in order of key, whose key's records fall into over `most` groups."""
    groups = matching.of(numbers)
    order = np.lexsort((groups, keys))
    starts = np.diff(groups[order], prepend=-1) != 0
    distinct, counts = np.unique(keys[order][starts], return_counts=True)
    order = np.lexsort((numbers, keys))
    return numbers[order][np.isin(keys[order], distinct[counts > most])]


class Conflicts:
    """`table` has the rows of `conflicts.csv`, for `eye_count` eyes. Only `usable` records count.

    A poor capture may miss the gallery's threshold. The `mixed` subjects are those whose captures
    disagree at the one-to-one threshold too, so that they are probably several people.
    """

    def __init__(
        self,
        setup: Setup,
        subjects: Subjects,
        pairs: Iterable[Hits],
        usable: Callable[[Array], Array],
    ) -> None:
        self._setup, self._subjects, self._matching = setup, subjects, Groups()
        for hits in pairs:
            same_eye = hits[subjects.eye_of(hits.probe) == subjects.eye_of(hits.gallery)]
            self._matching.link(same_eye.probe, same_eye.gallery)
        sided, unsided = [], []
        for numbers in subjects.buckets():
            numbers = numbers[usable(numbers)]
            known, subject = subjects.eyes[numbers] > 0, subjects.of(numbers)
            sided.append(self._split(numbers[known], subjects.eye_of, 1))
            unsided.append(self._split(numbers[np.isin(subject, subject[~known])], subjects.of, 2))
        # Even an exact run may have taken over its older pairs from one with an index.
        split = self._still_split(np.concatenate(sided), subjects.eye_of, 1, setup.goal.threshold)
        self.table = self._table(split)
        self.eye_count = len(np.unique(subjects.eye_of(split)))
        loose = setup.threshold.one_to_one
        mixed = [
            self._still_split(split, subjects.eye_of, 1, loose),
            self._still_split(np.concatenate(unsided), subjects.of, 2, loose),  # a person has two
        ]
        self.mixed = np.unique(subjects.of(np.concatenate(mixed)))

    def _split(self, numbers: Array, key_of: Callable[[Array], Array], most: int) -> Array:
        return _in_too_many_groups(numbers, key_of(numbers), self._matching, most)

    def _still_split(
        self, numbers: Array, key_of: Callable[[Array], Array], most: int, threshold: float
    ) -> Array:
        """As `_split`, after scoring each key's unlinked pairs exactly."""
        numbers = self._split(numbers, key_of, most)
        keys, fetch = key_of(numbers), self._subjects.records.templates
        sizes = np.searchsorted(keys, keys, "right") - np.searchsorted(keys, keys)
        few, keys = numbers[sizes <= MAX_RECHECKED], keys[sizes <= MAX_RECHECKED]
        for gap in range(1, sizes[sizes <= MAX_RECHECKED].max(initial=0)):
            group, min_key = self._matching.of(few), self._setup.goal.scoring.min_key(threshold)
            unlinked = np.flatnonzero((keys[gap:] == keys[:-gap]) & (group[gap:] != group[:-gap]))
            one, other = few[unlinked], few[unlinked + gap]
            found = score_records(self._setup, one, other, min_key, fetch).probe
            self._matching.link(one[found], other[found])
        return self._split(numbers, key_of, most)

    def _table(self, numbers: Array) -> Table:
        eye, group = self._subjects.eye_of(numbers), self._matching.of(numbers)
        order = np.lexsort((group, eye))
        groups_so_far = (np.diff(group[order], prepend=-1) != 0).cumsum()
        labels = self._subjects.records.labels(numbers[order])
        return Table(
            subject=labels.subjects,
            eye=EYE_NAMES[labels.eyes],
            id=labels.ids,
            group=groups_so_far - groups_so_far[np.searchsorted(eye, eye)] + 1,
        )

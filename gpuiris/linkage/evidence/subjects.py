"""Which records belong to one subject, in a few bytes for each record.

A subject is known here by the number of its first record. Ids and subjects' names stay where they
are stored, and are read for the records that need them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from gpuiris.core.records import LEFT, RIGHT, UNKNOWN_EYE
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.gallery import Gallery
from gpuiris.gallery.numbering import Excerpt, Numbered
from gpuiris.gallery.register import Register
from gpuiris.search.presentations import Presenter

# Names are grouped a bucket at a time. Each bucket takes one pass over the gallery's labels.
BUCKET_RECORDS = 1 << 18
MAX_BUCKETS = 64
SCAN_RECORDS = 1 << 20
OTHER_EYE = np.array([UNKNOWN_EYE, RIGHT, LEFT])


def may_be_other_eye(records: Array, sides: Array, than: Array | int) -> Array:
    """Whether each record may be of another eye than the one in the row `than`."""
    other: Array = (records != records[than]) & ((sides != sides[than]) | (sides == UNKNOWN_EYE))
    return other


def _hashes(names: Array) -> Array:
    """A number for each name, which does not depend on the width of the array's strings."""
    letters = np.ascontiguousarray(names).view(np.uint8).reshape(len(names), names.itemsize)
    weights = np.random.default_rng(0).integers(1 << 32, size=256, dtype=np.uint32)
    hashes: Array = (letters @ weights[: names.itemsize]) >> 16
    return hashes


@dataclass
class Subjects:
    """Each array has an item for each number of `records`: whether it is `live`, its side, its
    subject's `first` record, and its bucket."""

    records: Numbered
    live: Array
    eyes: Array
    first: Array
    bucket: Array
    presenter: Presenter = field(default_factory=Presenter)
    any_named: bool = False

    @classmethod
    def in_gallery(cls, gallery: Gallery, presenter: Presenter) -> Self:
        live, (eyes, bucket) = np.zeros(gallery.end, bool), np.zeros((2, gallery.end), np.uint8)
        buckets = min(MAX_BUCKETS, -(-gallery.end // BUCKET_RECORDS))
        for segment in gallery.segments():
            labels, rows = segment.labels(), slice(segment.first, segment.first + len(segment))
            live[rows], eyes[rows] = labels.ids != b"", labels.eyes
            bucket[rows] = _hashes(labels.names) % buckets
        first = np.arange(gallery.end, dtype=np.min_scalar_type(gallery.end))
        subjects = cls(gallery, live, eyes, first, bucket, presenter)
        for numbers in subjects.buckets():
            labels = gallery.labels(numbers)
            first[numbers] = numbers[labels.first_of_subject()]
            subjects.any_named |= bool((labels.subjects != b"").any())
        return subjects

    @classmethod
    def in_register(cls, register: Register, numbers: Array, presenter: Presenter) -> Self:
        """For all the records, enrolled or held, of some people. They are numbered from 0."""
        records = Excerpt(register.records, numbers)
        labels, first = (
            register.records.labels(numbers),
            records.rows_of(register.people_of(numbers)),
        )
        any_named = bool((labels.subjects != b"").any())
        return cls(records, labels.ids != b"", labels.eyes, first, 0 * first, presenter, any_named)

    def buckets(self) -> Iterator[Array]:
        """All the live records' numbers, a share at a time, with no subject split between two."""
        for bucket in range(int(self.bucket.max(initial=0)) + 1):
            yield np.concatenate(
                [
                    chunk.start + np.flatnonzero((self.bucket[chunk] == bucket) & self.live[chunk])
                    for chunk in self.chunks(SCAN_RECORDS)
                ]
            )

    def chunks(self, size: int) -> list[slice]:
        """Of all the numbers. There is at least one."""
        return chunks(max(len(self.live), 1), size)

    def of(self, numbers: Array) -> Array:
        """The subject of each record."""
        return self.first[numbers].astype(np.int64)

    def eye_of(self, numbers: Array) -> Array:
        """A number for each record that is shared by the records of its subject and side."""
        keys: Array = 3 * self.of(numbers) + self.eyes[numbers]
        return keys

    def names(self, subjects: Array) -> Array:
        return self.records.labels(subjects).names

    def views(self, views: Array) -> Templates:
        """The templates of records as they were presented."""
        return self.presenter.views(self.records.templates)(views)

    @cached_property
    def other_eye(self) -> Array:
        """For each record, the clearest capture of its subject's other eye; or -1."""
        other = np.full(len(self.live), -1, np.min_scalar_type(-len(self.live) - 1))
        for numbers in self.buckets():
            sided = numbers[self.eyes[numbers] > 0]
            other[sided] = self._clearest_of(
                sided, 3 * self.of(sided) + OTHER_EYE[self.eyes[sided]]
            )
        return other

    @property
    def any_with_two_eyes(self) -> bool:
        return self.any_named and bool(self.eyes.any()) and int(self.other_eye.max()) >= 0

    def records_of(self, subjects: Array) -> Array:
        """The numbers, in order, of all these subjects' records."""
        found = [
            chunk.start + np.flatnonzero(np.isin(self.first[chunk], subjects) & self.live[chunk])
            for chunk in self.chunks(SCAN_RECORDS)
        ]
        return np.concatenate(found)

    def clearest(self, subjects: Array, eyes: Array) -> Array:
        """For each subject and side, the record with the most valid bits; or -1 if it has none."""
        numbers = self.records_of(np.unique(subjects))
        return self._clearest_of(numbers[self.eyes[numbers] > 0], 3 * subjects + eyes)

    def _clearest_of(self, numbers: Array, wanted: Array) -> Array:
        """The clearest of `numbers` for each of the `wanted` values of `eye_of`; or -1."""
        if not len(numbers):
            return np.full(wanted.shape, -1)
        numbers = numbers[np.argsort(-self.records.valid_bits(numbers), kind="stable")]
        keys, firsts = np.unique(self.eye_of(numbers), return_index=True)
        indexes = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[indexes] == wanted, numbers[firsts][indexes], -1)

"""Which of a gallery's records belong to one subject, in a few bytes for each record.

A subject is known here by the enrolment number of its first record. Ids and subjects' names stay
in the gallery, and are read for the records that need them.
"""

from collections.abc import Iterator

import numpy as np

from gpuiris.core.templates import Array, chunks
from gpuiris.gallery import Gallery

# Names are grouped a bucket at a time. Each bucket takes one pass over the gallery's labels.
BUCKET_RECORDS = 1 << 18
MAX_BUCKETS = 64
SCAN_RECORDS = 1 << 20


def _hashes(names: Array) -> Array:
    """A number for each name, which does not depend on the width of the array's strings."""
    letters = np.ascontiguousarray(names).view(np.uint8).reshape(len(names), names.itemsize)
    weights = np.random.default_rng(0).integers(1 << 32, size=256, dtype=np.uint32)
    hashes: Array = (letters @ weights[: names.itemsize]) >> 16
    return hashes


class Subjects:
    """`live` and `eyes` have an item for each enrolment number."""

    def __init__(self, gallery: Gallery) -> None:
        self.gallery = gallery
        self.live = np.zeros(gallery.end, bool)
        self.eyes = np.zeros(gallery.end, np.uint8)
        # A record with no subject is its own, even if another's subject is spelled like its id.
        self._first = np.arange(gallery.end, dtype=np.min_scalar_type(gallery.end))
        self._buckets = min(MAX_BUCKETS, -(-gallery.end // BUCKET_RECORDS))
        self._bucket = np.zeros(gallery.end, np.uint8)
        self.any_named = False
        self.count = 0
        for segment in gallery.segments():
            labels, rows = segment.labels(), slice(segment.first, segment.first + len(segment))
            self.live[rows], self.eyes[rows] = labels.ids != b"", labels.eyes
            self._bucket[rows] = _hashes(labels.names) % self._buckets
        for numbers in self.buckets():
            self._group(numbers)

    def _group(self, numbers: Array) -> None:
        names = self.gallery.labels(numbers).subjects
        named = names != b""
        _, firsts, subject = np.unique(names[named], return_index=True, return_inverse=True)
        self._first[numbers[named]] = numbers[named][firsts][subject]
        self.any_named |= bool(named.any())
        self.count += len(firsts) + int(np.count_nonzero(~named))

    def buckets(self) -> Iterator[Array]:
        """All the live records' numbers, a share at a time, with no subject split between two."""
        for bucket in range(self._buckets):
            yield np.concatenate(
                [
                    chunk.start + np.flatnonzero((self._bucket[chunk] == bucket) & self.live[chunk])
                    for chunk in chunks(len(self.live), SCAN_RECORDS)
                ]
            )

    def of(self, numbers: Array) -> Array:
        """The subject of each record."""
        return self._first[numbers].astype(np.int64)

    def eye_of(self, numbers: Array) -> Array:
        """A number for each record that is shared by the records of its subject and side."""
        keys: Array = 3 * self.of(numbers) + self.eyes[numbers]
        return keys

    def names(self, subjects: Array) -> Array:
        return self.gallery.labels(subjects).names

    def records_of(self, subjects: Array) -> Array:
        """The numbers, in order, of all these subjects' records."""
        found = [
            chunk.start + np.flatnonzero(np.isin(self._first[chunk], subjects) & self.live[chunk])
            for chunk in chunks(len(self.live), SCAN_RECORDS)
        ]
        return np.concatenate(found)

    def clearest(self, subjects: Array, eyes: Array) -> Array:
        """For each subject and side, the record with the most valid bits; or -1 if it has none."""
        numbers = self.records_of(np.unique(subjects))
        numbers = numbers[self.eyes[numbers] > 0]
        if not len(numbers):
            return np.full(subjects.shape, -1)
        numbers = numbers[np.argsort(-self.gallery.valid_bits(numbers), kind="stable")]
        keys, firsts = np.unique(self.eye_of(numbers), return_index=True)
        wanted = 3 * subjects + eyes
        indexes = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        return np.where(keys[indexes] == wanted, numbers[firsts][indexes], -1)

"""Templates with their labels, and the checks that each record must pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuiris.core.templates import Array, Geometry, Rows, Templates, count_bits

MAX_LABEL_BYTES = 255
UNKNOWN_EYE, LEFT, RIGHT = 0, 1, 2
EYE_NAMES = np.array([b"", b"L", b"R"])

BLANK_SHARE = 0.1  # a code is blank if the rarer value fills less than this of its valid bits
BLANK_MIN_BITS = 128  # fewer valid bits than this can be one-sided by chance


def as_text(labels: Array) -> Array:
    """UTF-8 byte strings as text."""
    return labels.astype(np.dtypes.StringDType())


def texts(labels: Array) -> list[str]:
    return [label.decode() for label in labels.tolist()]


def as_labels(names: Iterable[str]) -> Array:
    """Text as UTF-8 byte strings."""
    return np.array([name.encode() for name in names], "S")


def quoted(label: bytes) -> str:
    """A label for a message, with control characters escaped."""
    return repr(label.decode())


@dataclass(frozen=True)
class Labels:
    """`ids` and `subjects` are UTF-8 byte strings, empty where absent; `eyes` is uint8."""

    ids: Array
    subjects: Array
    eyes: Array

    @classmethod
    def blank(cls, count: int) -> Labels:
        return cls(np.zeros(count, "S1"), np.zeros(count, "S1"), np.zeros(count, np.uint8))

    @classmethod
    def join(cls, parts: Sequence[Labels]) -> Labels:
        columns = ((part.ids, part.subjects, part.eyes) for part in [cls.blank(0), *parts])
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Rows) -> Labels:
        return Labels(self.ids[rows], self.subjects[rows], self.eyes[rows])

    @property
    def names(self) -> Array:
        """Each record's subject. A record with none is a subject of its own, named by its id."""
        return np.where(self.subjects != b"", self.subjects, self.ids)

    def first_of_subject(self) -> Array:
        """For each record, the row of its subject's first. A record with no subject is its own,
        even if another's subject is spelled like its id."""
        rows = np.arange(len(self))
        named = np.flatnonzero(self.subjects != b"")
        _, firsts, subject = np.unique(self.subjects[named], return_index=True, return_inverse=True)
        rows[named] = named[firsts][subject]
        return rows


@dataclass(frozen=True)
class Records:
    templates: Templates
    labels: Labels

    @classmethod
    def blank(cls, count: int, geometry: Geometry) -> Records:
        codes, masks = np.zeros((2, count, geometry.rows, geometry.row_bytes), np.uint8)
        return Records(Templates(codes, masks, geometry.columns), Labels.blank(count))

    @classmethod
    def join(cls, parts: Sequence[Records]) -> Records:
        templates = Templates.join([part.templates for part in parts])
        return cls(templates, Labels.join([part.labels for part in parts]))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows) -> Records:
        return Records(self.templates[rows], self.labels[rows])

    def blanked(self, rows: Array) -> Records:
        """A copy with nothing left of these rows: no bit, id, subject or eye."""

        def blank(array: Array) -> Array:
            copy = np.array(array)
            copy[rows] = array.dtype.type()
            return copy

        templates, labels = self.templates, self.labels
        return Records(
            Templates(blank(templates.codes), blank(templates.masks), templates.columns),
            Labels(blank(labels.ids), blank(labels.subjects), blank(labels.eyes)),
        )


def failed_encodings(templates: Templates) -> dict[int, str]:
    """The rows with an empty mask or a blank code, and which it is. Blank codes all match."""
    valid, ones = templates.valid_bits, count_bits(templates.codes & templates.masks)
    blank = (np.minimum(ones, valid - ones) < BLANK_SHARE * valid) & (valid >= BLANK_MIN_BITS)
    if templates.geometry.bits >= BLANK_MIN_BITS:
        few = np.flatnonzero(valid < BLANK_MIN_BITS)
        blank[few] = np.isin(count_bits(templates.codes[few]), (0, templates.geometry.bits))
    rows = np.flatnonzero(blank | (valid == 0)).tolist()
    return {row: "a blank code" if valid[row] else "an empty mask" for row in rows}


def first_repeat(ordered: Array) -> bytes | None:
    """The first label that stands twice in a sorted array."""
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    return bytes(repeats[0]) if len(repeats) else None


def _buckets(labels: Array, width: int) -> Array:
    """A 16-bit hash of each label's first `width` bytes, a multiple of eight."""
    words = labels.astype(f"S{width}").view(np.uint64).reshape(len(labels), width // 8)
    hashes = np.zeros(len(labels), np.uint64)
    for word in words.T:
        hashes = (hashes ^ word) * np.uint64(0x9E3779B97F4A7C15)
    return (hashes >> 48).view(np.int64)


def among(labels: Array, ordered: Array) -> Array:
    """Which of `labels` are in the sorted array `ordered`."""
    if not len(ordered):
        return np.zeros(len(labels), bool)
    found = np.ones(len(labels), bool)
    if len(ordered) < len(labels) // 4:
        # Comparing strings is slow, and a hash rules out most of the labels.
        width, wanted = -(-labels.itemsize // 8) * 8, np.zeros(1 << 16, bool)
        wanted[_buckets(ordered, width)] = True
        found = wanted[_buckets(labels, width)]
    possible = labels[found]
    # Searching with wider strings would copy all of `ordered`.
    indexes = np.searchsorted(ordered, possible.astype(ordered.dtype))
    found[found] = ordered[np.minimum(indexes, len(ordered) - 1)] == possible
    return found

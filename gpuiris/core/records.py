"""Templates with their labels, and the checks that each record must pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuiris.core.templates import Array, Rows, Templates, count_bits

MAX_LABEL_BYTES = 255
UNKNOWN_EYE, LEFT, RIGHT = 0, 1, 2
EYE_NAMES = np.array([b"", b"L", b"R"])

BLANK_SHARE = 0.1  # a code is blank if the rarer value fills less than this of its valid bits
BLANK_MIN_BITS = 128  # fewer valid bits than this can be one-sided by chance


def as_text(labels: Array) -> Array:
    """UTF-8 byte strings as text."""
    return labels.astype(np.dtypes.StringDType())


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


@dataclass(frozen=True)
class Records:
    templates: Templates
    labels: Labels

    @classmethod
    def join(cls, parts: Sequence[Records]) -> Records:
        templates = Templates.join([part.templates for part in parts])
        return cls(templates, Labels.join([part.labels for part in parts]))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Rows) -> Records:
        return Records(self.templates[rows], self.labels[rows])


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


def among(labels: Array, ordered: Array) -> Array:
    """Which of `labels` are in the sorted array `ordered`."""
    if not len(ordered):
        return np.zeros(len(labels), bool)
    # Searching with wider strings would copy all of `ordered`.
    indexes = np.searchsorted(ordered, labels.astype(ordered.dtype))
    found: Array = ordered[np.minimum(indexes, len(ordered) - 1)] == labels
    return found

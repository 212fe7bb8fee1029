"""Whether finding nothing means anything. A covered eye must not pass as a new one."""

from enum import IntFlag

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.gallery import Gallery
from gpuiris.search.noise import least_signal
from gpuiris.search.setup import Setup

SAMPLE = 256
USUAL_SHARE = 0.25  # a bit is worth having if it is valid in this much of the gallery
FAIR_SHARE = 0.5  # of a typical record's usable bits

MATCH, NO_MATCH, INCONCLUSIVE = STATUSES = (b"match", b"no_match", b"inconclusive")


class Seen(IntFlag):
    """What a search has shown of one record."""

    OTHER_SUBJECT = 1  # it has an undoubted match with another subject
    DOUBTED = 2
    OWN_SUBJECT = 4
    SET_ASIDE = 8
    TOO_MASKED = 16
    NO_TEXTURE = 32  # only probes are tested for this
    TOO_NOISY = 64


# A record with one of these flags could not have found its mate.
UNUSABLE = Seen.SET_ASIDE | Seen.TOO_MASKED | Seen.TOO_NOISY


# In order of precedence. Two covered captures that match each other show nothing of other people.
OUTCOMES = {
    Seen.OTHER_SUBJECT: (MATCH, b"matches another subject"),
    Seen.SET_ASIDE: (INCONCLUSIVE, b"shares an artefact with a crowd of records"),
    Seen.DOUBTED: (INCONCLUSIVE, b"has only doubtful matches"),
    Seen.TOO_MASKED: (INCONCLUSIVE, b"too few usable bits"),
    Seen.TOO_NOISY: (INCONCLUSIVE, b"too noisy to match its own eye"),
    Seen.NO_TEXTURE: (INCONCLUSIVE, b"too little texture: blurred, striped or flat"),
    Seen.OWN_SUBJECT: (MATCH, b"matches only its own subject"),
}


def statuses(seen: Array) -> tuple[Array, Array]:
    """Each record's status and its reason, from its `Seen` flags."""
    conditions = [seen & flag.value > 0 for flag in OUTCOMES]
    outcome = np.select(conditions, range(len(OUTCOMES)), len(OUTCOMES))
    names, reasons = map(np.array, zip(*OUTCOMES.values(), (NO_MATCH, b""), strict=True))
    return names[outcome], reasons[outcome]


def seen_in_matches(same_subject: Array, doubts: Array) -> Array:
    """The flag that each matching pair gives to its records."""
    undoubted = np.where(same_subject, Seen.OWN_SUBJECT.value, Seen.OTHER_SUBJECT.value)
    return np.where(doubts > 0, Seen.DOUBTED.value, undoubted).astype(np.uint8)


def status_counts(named: Array) -> dict[str, int]:
    """`named` holds statuses as bytes or as text."""
    named = named.astype("S12")
    return {status.decode(): int((named == status).sum()) for status in STATUSES}


def _usual_mask(gallery: Gallery) -> tuple[Array, int, float]:
    """The bits that are usually valid, the count of the others, and a typical record's of them."""
    sample = gallery.sample(min(SAMPLE, 8 * gallery.geometry.chunk_rows))
    _, masks = sample.unpack()
    usual = masks.sum(axis=0, dtype=np.uint16) >= USUAL_SHARE * len(sample)
    packed = np.packbits(usual, axis=-1)
    typical = np.median(count_bits(sample.masks & packed)) if len(sample) else 0
    return packed, int((~usual).sum()), float(typical)


class FairChance:
    """Tells whether a template shows enough for its mate to be found.

    Only usable bits count: those that are valid where the gallery usually has valid bits too.
    """

    def __init__(self, setup: Setup) -> None:
        geometry, threshold = setup.gallery.geometry, setup.goal.threshold
        self._usual_mask, self._unusual_bits, typical = setup.gallery.derived(
            "usual mask", lambda: _usual_mask(setup.gallery)
        )
        self.least_bits = max(1.0, FAIR_SHARE * typical)
        if setup.goal.scoring.normalised:
            self.least_bits = max(self.least_bits, least_signal(threshold) * geometry.bits)

    def _borderline(self, valid_bits: Array) -> Array:
        """The rows that have enough valid bits, but perhaps not enough usable ones."""
        enough = valid_bits >= self.least_bits
        return np.flatnonzero(enough & (valid_bits - self._unusual_bits < self.least_bits))

    def of_templates(self, templates: Templates) -> Array:
        """Only the masks of the borderline rows are read."""
        fair: Array = templates.valid_bits >= self.least_bits
        borderline = self._borderline(templates.valid_bits)
        for chunk in chunks(len(borderline), templates.geometry.chunk_rows):
            rows = borderline[chunk]
            fair[rows] = count_bits(templates.masks[rows] & self._usual_mask) >= self.least_bits
        return fair

    def of_gallery(self, gallery: Gallery) -> Array:
        """For each enrolment number."""
        fair = np.empty(gallery.end, bool)
        for segment in gallery.segments():
            templates = segment.templates(self._borderline(segment.valid_bits))
            fair[segment.first : segment.first + len(segment)] = self.of_templates(templates)
        return fair

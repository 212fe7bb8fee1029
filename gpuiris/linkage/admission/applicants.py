"""A batch of applicants, in every way that an eye can be presented to evade a search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Gallery
from gpuiris.linkage.probe_matches import subject_numbers
from gpuiris.search.probes import Probes
from gpuiris.signals.mirrors import RECOGNITION_SAMPLE, mirrored, recognise

UPRIGHT = "upright"


@dataclass(frozen=True)
class Applicants:
    """`presented` holds all the records in the first of the `ways`, then all in the second, and
    so on. An applicant is known by the row of their first record."""

    records: Records
    ways: tuple[str, ...]
    presented: Templates

    @classmethod
    def of(cls, probes: Probes, gallery: Gallery, encoder: str | None) -> "Applicants":
        upright, half = probes.templates, gallery.geometry.columns // 2
        ways = {UPRIGHT: upright, "upside down": upright.rotated(half)}
        encoder = encoder or recognise(gallery.sample(RECOGNITION_SAMPLE))
        if encoder and (in_mirror := mirrored(upright, encoder)) is not None:
            ways |= {"mirrored": in_mirror, "mirrored and upside down": in_mirror.rotated(half)}
        return cls(Records(upright, probes.labels), tuple(ways), Templates.join([*ways.values()]))

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def applicant(self) -> Array:
        """For each record."""
        return subject_numbers(self.records.labels)

    @cached_property
    def presented_labels(self) -> Labels:
        return Labels.join([self.records.labels] * len(self.ways))

    def record_of(self, presented_rows: Array) -> Array:
        records: Array = presented_rows % max(len(self), 1)
        return records

    def way_of(self, presented_rows: Array) -> Array:
        ways: Array = np.array(self.ways)[presented_rows // max(len(self), 1)]
        return ways

"""Finds probable label errors: eyes that match each other under different labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import EYE_NAMES
from gpuiris.core.templates import Array
from gpuiris.evaluation.dataset import LabelledSet
from gpuiris.gallery import Gallery
from gpuiris.gallery.scratch import scratch_gallery
from gpuiris.linkage.evidence.groups import Groups
from gpuiris.search.runners import find_pairs
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup

MAX_EXHAUSTIVE = 20_000  # templates; the labels of more are checked with the cascade


@dataclass(frozen=True)
class LabelErrors:
    """`rows` (2, count) are the pairs of records that match across labels, best score first."""

    dataset: LabelledSet
    gallery: Gallery  # all of the dataset's templates
    rows: Array
    scores: Array
    threshold: float

    @classmethod
    def find(cls, dataset: LabelledSet, settings: Settings, folder: Path) -> "LabelErrors":
        """Search all pairs with the default score and threshold, whatever is being evaluated.

        The user's threshold serves only where the data is too small to derive one.
        """
        gallery = scratch_gallery(folder, dataset.records.templates)

        def setup_with(threshold: float | None) -> Setup:
            checking = Settings.from_keywords(
                method="exhaustive" if len(gallery) <= MAX_EXHAUSTIVE else "cascade",
                backend=settings.backend,
                max_shift=max(settings.max_shift, Settings.max_shift),
                threshold=threshold,
            )
            return Setup.make(gallery, checking)

        try:
            setup = setup_with(None)
        except InputError:
            if settings.threshold is None:
                raise
            setup = setup_with(settings.threshold)
        pairs = find_pairs(setup)
        pairs = pairs[dataset.eye[pairs.probe] != dataset.eye[pairs.gallery]]
        scores = setup.goal.scoring.score(pairs.differing, pairs.valid)
        order = np.argsort(scores, kind="stable")
        rows = np.array([pairs.probe, pairs.gallery])
        return cls(dataset, gallery, rows[:, order], scores[order], setup.goal.threshold)

    def listed(self) -> list[dict[str, Any]]:
        """One entry for each pair of eyes, with its best score."""
        labels = self.dataset.records.labels
        eye_pairs = np.sort(self.dataset.eye[self.rows], axis=0)
        _, best, counts = np.unique(eye_pairs, axis=1, return_index=True, return_counts=True)
        return [
            {
                "subjects": [subject.decode() for subject in labels.subjects[self.rows[:, pair]]],
                "eyes": [side.decode() for side in EYE_NAMES[labels.eyes[self.rows[:, pair]]]],
                "matching_pairs": int(count),
                "score": float(self.scores[pair]),
            }
            for pair, count in zip(best, counts, strict=True)
        ]

    def merged(self) -> LabelledSet:
        """The dataset with each matching pair made one eye of one person."""

        def linked(numbers: Array) -> Array:
            groups = Groups()
            groups.link(*numbers[self.rows])
            return groups.of(numbers)

        return LabelledSet(
            self.dataset.records, linked(self.dataset.person), linked(self.dataset.eye)
        )

"""Labelled templates: their probable label errors, and their open-set split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.dedup import dedup
from gpuiris.core.errors import InputError
from gpuiris.core.records import EYE_NAMES, LEFT, RIGHT, Labels, Records
from gpuiris.core.templates import Array, Templates, index_in_run
from gpuiris.gallery import Gallery
from gpuiris.gallery.writer import writing
from gpuiris.linkage.findings import Groups

# Shares of the subjects. The rest are impostors, of which low false rates need many.
ENROLLED_SHARE, TRAINING_SHARE = 0.5, 0.05
MIN_SUBJECTS = 4
EXHAUSTIVE_CHECK = 20_000  # templates; the labels of more are checked with the cascade


def scratch_gallery(folder: Path, templates: Templates) -> Gallery:
    """A gallery whose ids are the row numbers."""
    ids, blank = np.arange(len(templates)).astype("S"), Labels.blank(len(templates))
    with writing(folder, create=True) as writer:
        writer.append(Records(templates, Labels(ids, blank.subjects, blank.eyes)), "")
        writer.commit()
    return Gallery(folder)


@dataclass(frozen=True)
class Dataset:
    """`person` and `eye` number each record's subject and its eye."""

    records: Records
    person: Array
    eye: Array

    @classmethod
    def of(cls, records: Records) -> "Dataset":
        for row in np.flatnonzero(records.labels.subjects == b"")[:1]:
            raise InputError(
                f"Record {records.labels.ids[row].decode()!r} has no subject. To be evaluated, "
                "every record needs one and, if both are there, its side: pass --labels."
            )
        person = np.unique(records.labels.subjects, return_inverse=True)[1]
        return cls(
            records, person, np.unique(3 * person + records.labels.eyes, return_inverse=True)[1]
        )

    def checked(
        self, folder: Path, fallback: float | None, **settings: Any
    ) -> tuple[list[dict[str, Any]], "Dataset"]:
        """Pairs of differently labelled eyes that match, and the dataset with each pair made one.

        They must match at the default threshold, or at `fallback` where none can be derived.
        """
        gallery = scratch_gallery(folder, self.records.templates)
        settings["method"] = "exhaustive" if len(gallery) <= EXHAUSTIVE_CHECK else "cascade"
        try:
            pairs = dedup(gallery, **settings).pairs
        except InputError:
            if fallback is None:
                raise
            pairs = dedup(gallery, threshold=fallback, **settings).pairs
        rows = np.array([pairs.id_a, pairs.id_b]).astype(np.int64)
        across = np.flatnonzero(self.eye[rows[0]] != self.eye[rows[1]])
        across = across[np.argsort(pairs.score[across], kind="stable")]
        _, best, counts = np.unique(
            np.sort(self.eye[rows[:, across]], axis=0), True, False, True, axis=1
        )
        eyes = Groups(self.eye.max() + 1)
        people = Groups(self.person.max() + 1)
        labels = self.records.labels
        eyes.link(*self.eye[rows[:, across]])
        people.link(*self.person[rows[:, across]])
        errors = [
            {
                "subjects": [subject.decode() for subject in labels.subjects[rows[:, pair]]],
                "eyes": [eye.decode() for eye in EYE_NAMES[labels.eyes[rows[:, pair]]]],
                "matching_pairs": int(count),
                "score": float(pairs.score[pair]),
            }
            for pair, count in zip(across[best], counts, strict=True)
        ]
        return errors, Dataset(self.records, people.of[self.person], eyes.of[self.eye])


@dataclass(frozen=True)
class Split:
    """Each set has one `Templates` for each eye that is used. `probes` are the genuine ones, whose
    `mates` are rows of `enrolled`, and then the impostors."""

    enrolled: list[Templates]
    probes: list[Templates]
    training: list[Templates]
    mates: Array
    distractors: int

    def counts(self) -> dict[str, int]:
        return {
            "enrolled": len(self.enrolled[0]),
            "distractors": self.distractors,
            "genuine": len(self.mates),
            "impostor": len(self.probes[0]) - len(self.mates),
            "training": len(self.training[0]),
        }


def _paired(dataset: Dataset, order: Array) -> Array:
    """(2, count) rows: each subject's k-th left capture beside its k-th right one."""
    order = order[np.argsort(dataset.eye[order], kind="stable")]
    subject = np.unique(dataset.records.labels.subjects, return_inverse=True)[1]
    keys = subject[order] * len(order) + index_in_run(dataset.eye[order])
    sides = dataset.records.labels.eyes[order]
    _, left, right = np.intersect1d(keys[sides == LEFT], keys[sides == RIGHT], return_indices=True)
    return np.array([order[sides == LEFT][left], order[sides == RIGHT][right]])


def split(
    dataset: Dataset, distractors: Templates | None, size: int | None, seed: int, both_eyes: bool
) -> Split:
    """Subjects are dealt out whole. One template, or one pair, of each enrolled eye is enrolled,
    and distractors fill the gallery up to `size` eyes."""
    random, people = np.random.default_rng(seed), np.unique(dataset.person)
    if len(people) < MIN_SUBJECTS:
        raise InputError(
            f"An evaluation needs at least {MIN_SUBJECTS} subjects, not {len(people)}."
        )
    place = np.zeros(people.max() + 1, int)
    place[random.permutation(people)] = np.arange(len(people))
    order = random.permutation(len(dataset.records))
    if both_eyes:
        labelled = Dataset.of(dataset.records)  # captures pair up within the labels as given
        rows = _paired(labelled, order)
        rows = rows[:, random.permutation(rows.shape[1])]
    else:
        rows = order[None]
    identity = (dataset.person if both_eyes else dataset.eye)[rows[0]]
    rank = place[dataset.person[rows[0]]]
    known = np.flatnonzero(rank < round(ENROLLED_SHARE * len(people)))
    training = rank >= len(people) - max(1, round(TRAINING_SHARE * len(people)))
    enrolled = np.sort(known[np.unique(identity[known], return_index=True)[1]])
    enrolled = enrolled[: size and size // len(rows)]
    genuine = np.setdiff1d(known[np.isin(identity[known], identity[enrolled])], enrolled)
    impostors = np.flatnonzero((rank >= round(ENROLLED_SHARE * len(people))) & ~training)
    if not (len(genuine) and len(impostors) and training.any()):
        what = "pairs of a left and a right eye" if both_eyes else "templates"
        raise InputError(f"There are too few {what} to evaluate: eyes need two or more each.")

    templates = dataset.records.templates
    extra = templates[:0] if distractors is None else distractors
    count = len(extra) // len(rows) if size is None else size // len(rows) - len(enrolled)
    if count * len(rows) > len(extra):
        raise InputError(
            f"A gallery of {size:,} needs {count * len(rows):,} --distractors, not {len(extra):,}."
        )
    shuffle = random.permutation(len(enrolled) + count)
    gallery = [
        Templates.join([templates[own[enrolled]], extra[side : count * len(rows) : len(rows)]])[
            shuffle
        ]
        for side, own in enumerate(rows)
    ]
    row_of = np.zeros(identity.max() + 1, int)
    row_of[identity[enrolled]] = np.argsort(shuffle)[: len(enrolled)]
    probes = [templates[own[np.concatenate([genuine, impostors])]] for own in rows]
    return Split(
        gallery,
        probes,
        [templates[own[training]] for own in rows],
        row_of[identity[genuine]],
        count,
    )

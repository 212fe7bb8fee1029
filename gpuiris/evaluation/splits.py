"""Open-set splits: which templates are enrolled, which search, and which train a threshold."""

from dataclasses import dataclass

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import LEFT, RIGHT, Records
from gpuiris.core.templates import Array, Templates, index_in_run
from gpuiris.evaluation.dataset import LabelledSet

# Shares of the subjects. The rest are impostors, of which low false rates need many.
ENROLLED_SHARE, TRAINING_SHARE = 0.5, 0.05
MIN_SUBJECTS = 4
NO_MATE = -1
MAX_DRAWS = 20  # for one split, where few subjects have two captures of an eye

# One `Templates`; or, where both eyes are fused, the left ones and the right ones, row for row.
Eyes = list[Templates]


@dataclass(frozen=True)
class Split:
    """The enrolled, probe and training rows of the dataset are each (sides, count): one side as a
    rule, and two where both eyes are fused.

    The gallery is the enrolled captures and then the distractors, put in `gallery_order`. `mates`
    gives each probe's row in it. The genuine probes come first, then the impostors with `NO_MATE`.
    """

    dataset: LabelledSet
    distractors: Templates
    enrolled_rows: Array
    probe_rows: Array
    training_rows: Array
    gallery_order: Array
    mates: Array

    def _eyes(self, rows: Array) -> Eyes:
        return [self.dataset.records.templates[side] for side in rows]

    def gallery(self) -> Eyes:
        sides = len(self.enrolled_rows)
        return [
            Templates.join([real, self.distractors[side::sides]])[self.gallery_order]
            for side, real in enumerate(self._eyes(self.enrolled_rows))
        ]

    def probes(self) -> Eyes:
        return self._eyes(self.probe_rows)

    def training(self) -> Eyes:
        return self._eyes(self.training_rows)

    def counts(self) -> dict[str, int]:
        genuine = int(np.count_nonzero(self.mates != NO_MATE))
        return {
            "enrolled": len(self.gallery_order),
            "distractors": len(self.gallery_order) - self.enrolled_rows.shape[1],
            "genuine": genuine,
            "impostor": len(self.mates) - genuine,
            "training": self.training_rows.shape[1],
        }

    def two_eye_searches(self) -> Array:
        """(2, count) probes: a left and a right one of one subject, both mated or neither."""
        rows = self.probe_rows[0]
        probe_of = np.zeros(len(self.dataset.records), int)
        probe_of[rows] = np.arange(len(rows))
        pairs: Array = probe_of[pair_eyes(self.dataset.records, rows)]
        left_mated, right_mated = self.mates[pairs] != NO_MATE
        return pairs[:, left_mated == right_mated]


def pair_eyes(records: Records, rows: Array) -> Array:
    """(2, count) of `rows`: each subject's k-th left capture beside its k-th right one.

    Captures pair up within the labels as given, since only those were taken together.
    """
    labelled = LabelledSet.from_labels(records)
    rows = rows[np.argsort(labelled.eye[rows], kind="stable")]
    visits = labelled.person[rows] * len(rows) + index_in_run(labelled.eye[rows])
    is_left, is_right = (records.labels.eyes[rows] == side for side in (LEFT, RIGHT))
    _, left, right = np.intersect1d(visits[is_left], visits[is_right], return_indices=True)
    return np.array([rows[is_left][left], rows[is_right][right]])


def _deal(
    dataset: LabelledSet,
    people: Array,
    distractors: Templates,
    size: int | None,
    both_eyes: bool,
    random: np.random.Generator,
) -> Split | None:
    """Enrol the first of `people` and train on the last. None if a set would be empty."""
    position_of = np.zeros(people.max() + 1, int)
    position_of[people] = np.arange(len(people))

    # A capture is a column of `captures`: the row of one record, or of a left and a right one.
    captures = random.permutation(len(dataset.records))[None]
    if both_eyes:
        captures = pair_eyes(dataset.records, captures[0])
        captures = captures[:, random.permutation(captures.shape[1])]
    sides = len(captures)
    identity = (dataset.person if both_eyes else dataset.eye)[captures[0]]
    position = position_of[dataset.person[captures[0]]]
    is_known = position < round(ENROLLED_SHARE * len(people))
    is_training = position >= len(people) - max(1, round(TRAINING_SHARE * len(people)))

    known = np.flatnonzero(is_known)
    enrolled = np.sort(known[np.unique(identity[known], return_index=True)[1]])
    if size is not None:
        enrolled = enrolled[: size // sides]
    genuine = np.setdiff1d(known[np.isin(identity[known], identity[enrolled])], enrolled)
    impostors = np.flatnonzero(~is_known & ~is_training)
    if not (len(genuine) and len(impostors) and is_training.any()):
        return None

    filling = len(distractors) // sides if size is None else size // sides - len(enrolled)
    if filling * sides > len(distractors):
        raise InputError(
            f"A gallery of {size:,} needs {filling * sides:,} --distractors, not "
            f"{len(distractors):,}. Leave the option out to have them made from the input."
        )
    gallery_order = random.permutation(len(enrolled) + filling)
    gallery_row_of = np.full(identity.max() + 1, NO_MATE)
    gallery_row_of[identity[enrolled]] = np.argsort(gallery_order)[: len(enrolled)]
    probes = np.concatenate([genuine, impostors])
    return Split(
        dataset,
        distractors[: filling * sides],
        enrolled_rows=captures[:, enrolled],
        probe_rows=captures[:, probes],
        training_rows=captures[:, is_training],
        gallery_order=gallery_order,
        mates=gallery_row_of[identity[probes]],
    )


def make_splits(
    dataset: LabelledSet,
    distractors: Templates,
    size: int | None,
    count: int,
    seed: int,
    both_eyes: bool = False,
) -> list[Split]:
    """Deal out whole subjects `count` times, and enrol one capture of each enrolled eye.

    Every second split deals the subjects of the one before in reverse, so that each subject is
    enrolled in one of the two. Distractors fill the gallery up to `size` eyes; without a size, all
    of them are enrolled.
    """
    random, people = np.random.default_rng(seed), np.unique(dataset.person)
    if len(people) < MIN_SUBJECTS:
        raise InputError(
            f"An evaluation needs at least {MIN_SUBJECTS} subjects, not {len(people)}."
        )
    splits: list[Split] = []
    for draw in range(count * MAX_DRAWS):
        people = people[::-1] if draw % 2 else random.permutation(people)
        if split := _deal(dataset, people, distractors, size, both_eyes, random):
            splits.append(split)
        if len(splits) == count:
            return splits
    what = "pairs of a left and a right eye" if both_eyes else "templates"
    raise InputError(f"There are too few {what} to evaluate: eyes need two or more each.")

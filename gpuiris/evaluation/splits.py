"""Open-set splits: which templates are enrolled, which search, and which train a threshold."""

from dataclasses import dataclass

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import LEFT, RIGHT, Records
from gpuiris.core.templates import Array, Templates, index_in_run
from gpuiris.evaluation.dataset import Dataset

# Shares of the subjects. The rest are impostors, of which low false rates need many.
ENROLLED_SHARE, TRAINING_SHARE = 0.5, 0.05
MIN_SUBJECTS = 4
NO_MATE = -1

# One `Templates`; or, where both eyes are fused, the left ones and the right ones, row for row.
Eyes = list[Templates]


@dataclass(frozen=True)
class Split:
    """`mates` gives each probe's row in `enrolled`. The genuine probes come first, and then the
    impostors, with `NO_MATE`."""

    enrolled: Eyes
    probes: Eyes
    training: Eyes
    mates: Array
    distractors: int

    def counts(self) -> dict[str, int]:
        genuine = int(np.count_nonzero(self.mates != NO_MATE))
        return {
            "enrolled": len(self.enrolled[0]),
            "distractors": self.distractors,
            "genuine": genuine,
            "impostor": len(self.mates) - genuine,
            "training": len(self.training[0]),
        }


def pair_eyes(records: Records, rows: Array) -> Array:
    """(2, count) of `rows`: each subject's k-th left capture beside its k-th right one.

    Captures pair up within the labels as given, since only those were taken together.
    """
    labelled = Dataset.from_labels(records)
    rows = rows[np.argsort(labelled.eye[rows], kind="stable")]
    visits = labelled.person[rows] * len(rows) + index_in_run(labelled.eye[rows])
    is_left, is_right = (records.labels.eyes[rows] == side for side in (LEFT, RIGHT))
    _, left, right = np.intersect1d(visits[is_left], visits[is_right], return_indices=True)
    return np.array([rows[is_left][left], rows[is_right][right]])


def make_split(
    dataset: Dataset, distractors: Templates, size: int | None, seed: int, both_eyes: bool
) -> Split:
    """Deal out whole subjects, and enrol one capture of each eye of the enrolled ones.

    Distractors fill the gallery up to `size` eyes; without a size, all of them are enrolled.
    """
    random, people = np.random.default_rng(seed), np.unique(dataset.person)
    if len(people) < MIN_SUBJECTS:
        raise InputError(
            f"An evaluation needs at least {MIN_SUBJECTS} subjects, not {len(people)}."
        )
    position_of = np.zeros(people.max() + 1, int)
    position_of[random.permutation(people)] = np.arange(len(people))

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
        what = "pairs of a left and a right eye" if both_eyes else "templates"
        raise InputError(f"There are too few {what} to evaluate: eyes need two or more each.")

    filling = len(distractors) // sides if size is None else size // sides - len(enrolled)
    if filling * sides > len(distractors):
        raise InputError(
            f"A gallery of {size:,} needs {filling * sides:,} --distractors, "
            f"not {len(distractors):,}."
        )
    templates, shuffle = dataset.records.templates, random.permutation(len(enrolled) + filling)
    gallery = []
    for side, rows in enumerate(captures):
        parts = [templates[rows[enrolled]], distractors[side : filling * sides : sides]]
        gallery.append(Templates.join(parts)[shuffle])
    gallery_row_of = np.full(identity.max() + 1, NO_MATE)
    gallery_row_of[identity[enrolled]] = np.argsort(shuffle)[: len(enrolled)]
    probes = np.concatenate([genuine, impostors])
    return Split(
        enrolled=gallery,
        probes=[templates[rows[probes]] for rows in captures],
        training=[templates[rows[is_training]] for rows in captures],
        mates=gallery_row_of[identity[probes]],
        distractors=filling,
    )

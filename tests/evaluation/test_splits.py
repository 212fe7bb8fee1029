"""Splits, and the distractors that fill them."""

import numpy as np
import pytest
from helpers import people

from gpuiris.backends import choose
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Templates
from gpuiris.evaluation.dataset import LabelledSet
from gpuiris.evaluation.exact import all_scores
from gpuiris.evaluation.splits import NO_MATE, make_splits
from gpuiris.formats.intake import read_records
from gpuiris.signals.distractors import splice

DATASET = LabelledSet.from_labels(read_records([people(720, captures=3, duplicates=0)]))
DISTRACTORS = splice(DATASET.records.templates, 400)


@pytest.mark.parametrize("both_eyes", [False, True])
def test_splits_are_open_set_and_seeded(both_eyes):
    splits, again, other = (
        make_splits(DATASET, DISTRACTORS, 150, 3, seed, both_eyes) for seed in (1, 1, 2)
    )
    assert splits[0].probe_rows.tolist() == again[0].probe_rows.tolist()
    assert splits[0].probe_rows.tolist() != other[0].probe_rows.tolist()
    row_of = {code.tobytes(): row for row, code in enumerate(DATASET.records.templates.codes)}

    def rows(templates):
        return np.array([row_of.get(code.tobytes(), -1) for code in templates.codes])

    eyes, enrolled_people = 1 if both_eyes else 2, []
    counts = {"enrolled": 75, "distractors": 15, "genuine": 120, "impostor": 162, "training": 18}
    for split in splits:
        assert split.counts() == {name: eyes * count for name, count in counts.items()}
        mated = split.mates != NO_MATE
        for sets in zip(split.gallery(), split.probes(), split.training(), strict=True):
            enrolled, probes, training = map(rows, sets)
            assert (DATASET.eye[probes[mated]] == DATASET.eye[enrolled[split.mates[mated]]]).all()
            enrolled = enrolled[enrolled >= 0]
            assert len(set(DATASET.eye[enrolled])) == len(enrolled)
            assert not set(enrolled) & set(probes)
            groups = [set(DATASET.person[group]) for group in (enrolled, probes[~mated], training)]
            assert len(set().union(*groups)) == sum(map(len, groups)) == 120
        enrolled_people.append(groups[0])
    assert not enrolled_people[0] & enrolled_people[1] and enrolled_people[2] != enrolled_people[0]


def test_a_two_eye_search_is_one_subjects_left_and_right():
    split = make_splits(DATASET, DISTRACTORS, None, 1, 0)[0]
    left, right = split.probe_rows[0][split.two_eye_searches()]
    labels = DATASET.records.labels
    assert len({*left, *right}) == len(split.mates)
    assert (labels.subjects[left] == labels.subjects[right]).all()
    assert (labels.eyes[left] != labels.eyes[right]).all()


@pytest.mark.parametrize("columns", [1, 7, 75, 128])
def test_each_sector_of_a_distractor_is_a_real_one_from_far_round_the_eye(columns):
    codes = np.random.default_rng(0).random((3, 24, columns)) < 0.5
    masks = np.ones_like(codes)
    masks[0], masks[1, 0] = False, False
    real = Templates.pack(codes, masks)
    made = splice(real, 20, seed=5)
    assert (made.codes == splice(real, 20, seed=5).codes).all()
    made_codes, made_masks = made.unpack()
    assert (Templates.pack(made_codes, made_masks).codes == made.codes).all()  # no padding is set
    assert {mask.tobytes() for mask in made_masks} == {masks[1].tobytes(), masks[2].tobytes()}
    far = range(columns // 4, 3 * columns // 4 + 1)
    sources = np.concatenate([np.roll(codes[1:], -shift, axis=-1) for shift in far])
    for first in range(0, columns, 8):
        differing = (made_codes[:, None] ^ sources)[..., first : first + 8].mean(axis=(2, 3))
        assert np.isin(differing, (0, 1)).any(axis=1).all()


def test_distractors_score_like_real_impostors_even_against_their_donors(iitd):
    real = read_records([iitd]).templates[::8]
    backend, scoring = choose("cpu")[0], Scoring(real.geometry)
    impostors = all_scores(backend, real[:130], real[150:], scoring)
    distractors = all_scores(backend, real[:40], splice(real[:40], 400), scoring)
    assert distractors.mean() == pytest.approx(impostors.mean(), abs=0.004)
    assert distractors.std() == pytest.approx(impostors.std(), rel=0.25)
    assert np.quantile(distractors, 0.001) > np.quantile(impostors, 0.001) - 0.005

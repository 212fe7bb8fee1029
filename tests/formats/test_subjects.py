"""A subject's name means one person, and a person has one name, however the input was saved."""

import numpy as np
import pandas as pd
import pytest
from helpers import contents, part, people

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.formats.intake import InputOptions, read_records

CODES = people(2)["codes"]
NINE_DIGITS = np.array([400000001, 400000002])


def subjects_read(subjects, **options):
    records = read_records([{"codes": CODES, "subjects": subjects}], InputOptions(**options))
    return [subject.decode() for subject in records.labels.subjects]


@pytest.mark.parametrize(
    "subjects",
    [
        NINE_DIGITS.astype(np.float32),
        list(NINE_DIGITS.astype(np.float32)),
        np.ma.array(NINE_DIGITS, np.float32),
        pd.Series(NINE_DIGITS, dtype="float32"),
        pd.Series([400000001, None], dtype="Float32"),
        np.array([3001, 3002], np.float16),
        [9.9e17, 1.0],
        ["9.9e+17", "1"],
        ["1,23457E+11", "1"],
        ["1e+16", "1"],
        ["1.0E10", "1"],
    ],
)
def test_rounded_numbers_are_refused(subjects):
    with pytest.raises(InputError, match="round"):
        subjects_read(subjects)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (np.array([1001, 16_777_215], np.float32), ["1001", "16777215"]),
        (NINE_DIGITS.astype(float), ["400000001", "400000002"]),
        (["1001.0", "1001,00"], ["1001", "1001"]),
        (["1001  ", "\t1001\N{NO-BREAK SPACE}"], ["1001", "1001"]),
        (["Jose\N{COMBINING ACUTE ACCENT}", "\ufeffJosé"], ["José", "José"]),
        (["007", "12e345"], ["007", "12e345"]),
        (["12.1", "1.000"], ["12.1", "1.000"]),
    ],
)
def test_a_name_has_one_spelling_in_arrays_and_in_tables(given, stored, here):
    assert subjects_read(given) == stored
    pd.DataFrame({"id": [0, 1], "subject": list(map(str, given))}).to_csv("t.csv", index=False)
    if not isinstance(given, np.ndarray):
        assert subjects_read(None, labels="t.csv") == stored


def captures(visit=0, seed=0, without=()):
    """Twenty people, named 001 and so on. The ids do not depend on the visit."""
    arrays = people(40, rows=20, columns=256, duplicates=0, visit=visit, seed=seed)
    arrays["subjects"] = np.repeat([f"{number:03}" for number in range(1, 21)], 2)
    arrays["ids"] = np.strings.add(arrays["subjects"], arrays["eyes"])
    return {name: array for name, array in arrays.items() if name not in without}


def added(arrays):
    return arrays | {"ids": np.strings.add(arrays["ids"], "-new")}


def test_a_name_that_has_lost_its_zeros_is_refused_for_the_same_eyes_only(here):
    gpuiris.enroll("g", captures())
    unpadded = {"subjects": np.repeat(np.arange(1, 21), 2)}
    with pytest.raises(InputError, match="'1' has the eyes of the gallery's '001'"):
        gpuiris.enroll("g", added(captures(visit=1)) | unpadded)
    assert gpuiris.enroll("g", added(captures(seed=1)) | unpadded).enrolled == 40


@pytest.mark.parametrize("enrolled", [slice(None), slice(0, None, 2)])
@pytest.mark.parametrize("appended", [slice(None), slice(0, None, 2)])
def test_colliding_names_are_found_without_eyes(enrolled, appended, here):
    gpuiris.enroll("g", part(captures(without=["eyes"]), enrolled))
    with pytest.raises(InputError, match="have other eyes in the gallery"):
        gpuiris.enroll("g", added(part(captures(seed=1, without=["eyes"]), appended)))
    gpuiris.enroll("g", added(part(captures(visit=1, without=["eyes"]), appended)))


def test_a_persons_other_eye_is_no_collision(here):
    gpuiris.enroll("g", part(captures(), slice(0, 20, 2)))
    gpuiris.enroll("g", part(captures(), slice(1, 20, 2)))
    gpuiris.enroll("g", part(captures(without=["eyes"]), [20]))
    assert gpuiris.enroll("g", part(captures(without=["eyes"]), [21])).templates == 22


@pytest.mark.parametrize("without", [(), ("eyes",), ("eyes", "subjects")])
def test_a_stranger_cannot_replace_a_usable_capture(without, here):
    gpuiris.enroll("g", captures(without=without))
    stranger, before = part(captures(seed=1, without=without), [4]), contents("g")
    covered = stranger | {"masks": stranger["masks"] & (np.arange(256) < 40)}
    for replacement in (stranger, covered, stranger | {"subjects": ["another"]}):
        with pytest.raises(InputError, match="such as '003L', match none of their subject's"):
            gpuiris.enroll("g", replacement, replace=True)
    assert contents("g") == before
    assert gpuiris.enroll("g", part(captures(1, without=without), [4]), replace=True).replaced == 1
    assert gpuiris.enroll("g", stranger, replace=True, same_subjects=True).replaced == 1


def test_an_unusable_capture_is_replaced_freely_unless_its_eye_has_another(here):
    spoilt, stranger = captures(), captures(seed=1)
    spoilt["masks"][0] &= np.arange(256) < 40
    spoilt["codes"][[2, 4]] = np.random.default_rng(0).random((2, 20, 256)) < 0.5
    gpuiris.enroll("g", spoilt, added(part(captures(visit=2), [4])), same_subjects=True)
    with pytest.raises(InputError, match="003L"):
        gpuiris.enroll("g", part(stranger, [4]), replace=True)
    assert gpuiris.enroll("g", part(captures(visit=1), [0, 2, 4]), replace=True).replaced == 3

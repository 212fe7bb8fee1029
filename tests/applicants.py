"""Applications by people whose true identity the tests know."""

import csv
from pathlib import Path

import numpy as np
from helpers import people

import gpuiris
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.linkage.admission.settling import casefile_of, judging_setup
from gpuiris.linkage.results import writing

VISITS = [people(240, duplicates=0, visit=visit) for visit in range(4)]
ENROLLED_PEOPLE = 40
SEARCH = {"threshold": 0.33, "allow_mismatch": True}
SAVED_COLUMNS = (
    *("subject_a", "subject_b", "id_a", "id_b", "mark", "reviewer", "time", "note"),
    *("application_a", "application_b", "evidence"),
)


def application(name, left, right=None, visit=1, tag=None):
    """The left eye of the person `left` and the right eye of `right`, who is usually the same."""
    rows = [2 * left, 2 * (left if right is None else right) + 1]
    tag = f"{name}-{left}-{visit}" if tag is None else tag
    labels = {"ids": [f"{tag}-L", f"{tag}-R"], "subjects": [name] * 2, "eyes": ["L", "R"]}
    arrays = {column: VISITS[visit][column][rows] for column in ("codes", "masks")}
    return arrays | {column: np.array(values) for column, values in labels.items()}


def covered(captures, eyes=1):
    captures["masks"][:eyes, :, 12:] = False
    return captures


def together(*applications):
    return {name: np.concatenate([each[name] for each in applications]) for name in applications[0]}


def enrol_population(gallery="g"):
    everyone = (application(f"P{n}", n, visit=0) for n in range(ENROLLED_PEOPLE))
    gpuiris.enroll(gallery, together(*everyone))


def admit(*applications, gallery="g", **options):
    """Each applicant's decision and candidate."""
    result = gpuiris.admit(gallery, together(*applications), **SEARCH | options)
    return {row["subject"]: (row["decision"], row["candidate"]) for row in result.decisions}


def enrolled_names(gallery="g"):
    subjects = gpuiris.Gallery(gallery).labels().subjects[2 * ENROLLED_PEOPLE :]
    return sorted({name.decode() for name in subjects if name})


def shown_pairs(gallery="g"):
    """The rows that the pages of `cases` show."""
    register = Register.latest(gallery)
    casefile = casefile_of(register, judging_setup(register), register.in_state(State.OPEN))
    return [row for piece in writing._pairs(casefile) for row in piece.table]


def save_marks(path, rows):
    """As a page saves its rows, to which `mark` and perhaps more have been added."""
    with Path(path).open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, SAVED_COLUMNS, extrasaction="ignore")
        writer.writeheader()
        for row in rows:
            applications = {name: row[name] or "" for name in ("application_a", "application_b")}
            writer.writerow(row | applications)
    return path

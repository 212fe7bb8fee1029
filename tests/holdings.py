"""All that a gallery holds, in a form that can be compared between galleries."""

import numpy as np

from gpuiris.core.records import texts
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import capture_digests
from gpuiris.linkage.marks.people import locate


def _records(gallery):
    numbers = np.setdiff1d(np.arange(gallery.end), gallery.removed())
    labels, bits = gallery.labels(numbers), capture_digests(gallery.templates(numbers))
    columns = (texts(labels.ids), texts(labels.subjects), labels.eyes.tolist(), bits.tolist())
    return dict(zip(numbers.tolist(), zip(*columns, strict=True), strict=True))


def _rows(table, *left_out):
    columns = (column for name, column in table.columns().items() if name not in left_out)
    return [repr(row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def holdings(gallery="g"):
    """Without times. A mark is given with the records that stand for its two people today."""
    register = Register.latest(gallery)
    people = locate(register.marks, register)[0].T.tolist()
    return {
        "records": _records(register.gallery),
        "held": _records(register.held),
        "applications": _rows(register.applications, "time"),
        "captures": _rows(register.captures),
        "matches": _rows(register.matches),
        "rulings": _rows(register.rulings),
        "tombstones": _rows(register.tombstones),
        "marks": [(*pair, mark.mark) for pair, mark in zip(people, register.marks, strict=True)],
    }

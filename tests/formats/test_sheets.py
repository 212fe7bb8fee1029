"""Tables of labels as spreadsheets save them, and text that passes through our CSV."""

import csv
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import people

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.core.records import Labels
from gpuiris.formats.sheets import LabelTable, read_sheet
from gpuiris.formats.tables import Table, write_csv

CLEAN = 'id,subject,eye\n007,"Łukasz, ""Ł""",L\n=1+1,008,R\nc,,\n'
SHEETS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": 'sep=;\nID; Subject ;Eye\n007;"Łukasz, ""Ł""";left\n\'=1+1;008;Right\nc\n;;\n',
    "titled": "Enrolments, week 3\n\neye\tnote\tsubject\tid\t\n"
    'l\tx\tŁukasz, "Ł"\t007 \t\n\nr\t\t008\t=1+1\n\t\t\tc\nL\t\tz\tabsent\n',
    "repeated": CLEAN + CLEAN,
    "other column names": CLEAN.replace("subject,eye", "Subject ID,eye_side"),
    **{word: CLEAN.replace("c,,", f"c,{word},{word}") for word in ("NA", "#N/A", "NULL", "nan")},
    "pasted": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
}


@pytest.fixture
def labelled(here):
    def enrol(text, encoding="utf-8"):
        Path("labels.csv").write_bytes(text.encode(encoding, "replace"))
        gpuiris.enroll(
            "g", {"codes": people(3)["codes"], "ids": ["007", "=1+1", "c"]}, labels="labels.csv"
        )
        return gpuiris.Gallery("g").labels()

    return enrol


@pytest.mark.parametrize("form", SHEETS)
def test_labels_as_spreadsheets_save_them(form, labelled):
    labels = labelled(SHEETS[form])
    assert labels.subjects.tolist() == ['Łukasz, "Ł"'.encode(), b"008", b""]
    assert labels.eyes.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("007", "7"), "It has '7': keep the ids as text"),
        (CLEAN.replace("c,,\n", ""), "no row for the id 'c'"),
        (CLEAN + "007,other,L\n", "line 5: the id '007' stands earlier"),
        (CLEAN.replace("R\n", "2\n"), "line 3: '2' is not an eye"),
        (CLEAN.replace("008", "1.23457E+11"), "rounded"),
        (CLEAN.replace("008", "9.9e+17"), "line 3: a spreadsheet or a float rounded"),
        (CLEAN.replace("008", "9007199254740992.0"), "rounded"),
        (CLEAN.replace("008", "Smith, J"), "line 3 has more cells"),
        (CLEAN.replace("008", '"Smith'), "not CSV"),
        (CLEAN.replace("subject", "person"), "no column is named 'subject'"),
        (CLEAN.replace("c,,", "c.png,,"), "leaves out the file's ending"),
        (CLEAN.partition("\n")[2], "no line names the columns"),
    ],
)
def test_labels_that_cannot_be_trusted(text, message, labelled):
    with pytest.raises(InputError, match=message):
        labelled(text)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        labelled(CLEAN, "utf-16")
    assert not Path("g").exists()


@pytest.mark.parametrize(
    ("text", "subjects", "eyes"),
    [
        ("id,subject\nb,new\n", [b"p", b"new", b"r"], [1, 1, 0]),
        ("eye,id\nR,b\nleft,c\n", [b"p", b"q", b"r"], [1, 2, 1]),
        ("id,subject,eye\nb,,R\nc,Nan,\n", [b"p", b"q", b"Nan"], [1, 2, 0]),
    ],
)
def test_a_table_may_change_some_labels_of_some_records(text, subjects, eyes, here):
    Path("t.csv").write_text(text)
    before = Labels(np.array(list("abc"), "S"), np.array(list("pqr"), "S"), np.uint8([1, 1, 0]))
    table = LabelTable(Path("t.csv"))
    after = table.relabelled(before)
    assert (after.subjects.tolist(), after.eyes.tolist()) == (subjects, eyes)
    assert table.ids[0] == b"b"


def test_one_endless_line_is_refused_without_being_read(here):
    with Path("t.csv").open("wb") as stream:
        stream.truncate(1_900_000_000)  # sparse, so it takes no room
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 1 is over the limit"):
            LabelTable(Path("t.csv"))
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_text_survives_our_csv_and_a_spreadsheet(here):
    def read_back():
        return [row["name"] for _, row in read_sheet(Path("t.csv"), ["name"])]

    ordinary = ["'t Hart", "O'Neil", "=1+1", "-5", "@x", "007", 'a, "b"', "two\nlines", "眼", "'"]
    escaped_already = ["'=1+1", "''x"]
    write_csv(Path("t.csv"), [Table(name=np.array(ordinary + escaped_already))])
    assert read_back() == ordinary + escaped_already

    # Some spreadsheets take the apostrophe as "this is text", and save the cell without it.
    with Path("t.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.reader(stream))
    assert not any(row[0].startswith(tuple("=+-@")) for row in rows)
    with Path("t.csv").open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, delimiter=";").writerows([row[0].removeprefix("'"), 1] for row in rows)
    assert read_back()[: len(ordinary)] == ordinary

"""A registry's month, through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
from conftest import ROOT
from helpers import contents, part, people, rows_of, write_marks
from typer.testing import CliRunner

from gpuiris.cli.app import app

SIZE = {"rows": 20, "columns": 256}
POPULATION = people(500, duplicates=0.1, **SIZE)
AGAIN = people(500, duplicates=0.1, visit=1, **SIZE)


def gpuiris(line, status=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == status, result.exception or result.output
    return result.output + str(result.exception or "")


def night(name, previous, status=0):
    return gpuiris(f"run jobs/nightly.toml --var night={name} --var previous={previous}", status)


def test_a_registrys_month(here):
    shutil.copytree(ROOT / "jobs", "jobs")
    np.savez("population.npz", **part(POPULATION, slice(400)))
    gpuiris("run jobs/full-dedup.toml --var templates=../population.npz")
    found = [
        (row["subject_a"], row["subject_b"]) for row in rows_of("jobs/runs/full/duplicates.csv")
    ]
    (cleared, disputed, confirmed), gallery = found[:3], "jobs/gallery"

    # The first week: two reviewers work through the first run.
    write_marks("ana.csv", (*cleared, "different", "ana"), (*disputed, "same", "ana"))
    write_marks("ben.csv", (*disputed, "different", "ben"), (*confirmed, "same", "ben"))
    printed = gpuiris(f"decide {gallery} ana.csv ben.csv")
    assert "Took 4 marks" in printed and f"still open: {disputed[0]!r}" in printed

    # Nights: one with applicants, whose job fails half way, and an empty one.
    for name in ("first", "second"):
        Path("jobs/incoming", name).mkdir(parents=True)
    np.savez("jobs/incoming/first/applicants.npz", **part(POPULATION, slice(400, None)))
    assert "not a finished run" in night("first", "mistyped", status=1)
    night("first", "full")
    decisions = rows_of("jobs/admissions/first/decisions.csv")
    _, firsts = np.unique(POPULATION["people"], return_index=True)
    new = set(POPULATION["subjects"][firsts[firsts >= 400]])
    assert {row["subject"] for row in decisions if row["decision"] == "new"} == new
    assert "0 applicants" in night("second", "first")
    marks = {
        (row["subject_a"], row["subject_b"]): row["mark"]
        for row in rows_of("jobs/runs/second/duplicates.csv")
    }
    assert marks == dict.fromkeys(found[3:], "") | {disputed: "disputed", confirmed: "same"}

    # At the counter: a check, a correction and a better capture.
    np.savez("visitor.npz", **part(AGAIN, slice(2)))
    assert "A match" in gpuiris(f"verify {gallery} s0-000000 visitor.npz")
    assert "No match" in gpuiris(f"verify {gallery} s0-000001 visitor.npz", status=3)
    Path("fix.csv").write_text("id,eye\ns0-000000-L1,R\ns0-000000-R1,L\n")
    assert "Relabelled 2" in gpuiris(f"relabel {gallery} fix.csv")
    np.savez("better.npz", codes=AGAIN["codes"][2], masks=AGAIN["masks"][2], ids=["s0-000001-L1"])
    assert "1 in place of" in gpuiris(f"enroll {gallery} better.npz --replace")

    # An auditor asks why, and a person asks to be forgotten.
    printed = gpuiris(f"show {gallery} {confirmed[1]} --run jobs/runs/second")
    for fact in (
        "a reviewer marked them the same",
        "Method cascade",
        "derived for an FPIR",
        "'ben'",
    ):
        assert fact in printed
    held_back = next(row for row in decisions if row["decision"] == "duplicate")
    shown = gpuiris(f"show {gallery} {held_back['subject']} --run jobs/admissions/first --json")
    assert "Rule on eyes: together" in gpuiris(
        f"show {gallery} {held_back['subject']} --run jobs/admissions/first"
    )
    assert json.loads(shown)["run"]["decision"]["candidate"] == held_back["candidate"]
    runs = [*Path("jobs/runs").iterdir(), *Path("jobs/admissions").iterdir()]
    scrub = " ".join(f"--scrub {run}" for run in runs)
    gpuiris(f"remove {gallery} --subject {confirmed[1]} --subject {held_back['subject']} {scrub}")
    Path("jobs/incoming/first/applicants.npz").unlink()
    everything = b"".join(contents("jobs").values())
    assert (
        confirmed[1].encode() not in everything and held_back["subject"].encode() not in everything
    )

    # The month's end: a move, a backup that is mixed up, and the books.
    shutil.move(gallery, "moved")
    Path("moved/manifest.json").unlink()
    assert "gpuiris repair moved" in gpuiris("info moved", status=1)
    gpuiris("repair moved")
    gpuiris("dedup moved -o last --since jobs/runs/second")
    assert len(rows_of("last/subjects.csv")) == 200 + len(new) - 1
    commands = [entry["command"] for entry in json.loads(gpuiris("log moved --json"))]
    assert commands == ["enroll", "decide", "admit", "relabel", "enroll", "remove", "repair"]

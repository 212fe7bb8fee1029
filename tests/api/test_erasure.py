"""Erasure reaches every result, says what it could not reach, and survives being interrupted."""

import errno
import itertools
import os
import shutil
import zipfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from applicants import SEARCH, VISITS, admit, application, covered, enrol_population, together
from helpers import contents, killed, rows_of, write_marks
from typer.testing import CliRunner

import gpuiris
from gpuiris.cli.app import app
from gpuiris.core.errors import GalleryError, InputError, NotScrubbedError
from gpuiris.core.files import LOCK, locked
from gpuiris.gallery.writer import writing
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.results.scrubbing import require_result

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.usefixtures("small_calibration"),
]

# How many moments each sweep tries. With 0 it tries every one, which takes some minutes.
MOMENTS = int(os.environ.get("GPUIRIS_SWEEP_MOMENTS", "4"))
NIGHT = [application("OLDNAME", 50), application("GUS", 51), application("FRAUD", 5)]
PROBES = together(application("OLDNAME", 50, visit=2), application("P1", 1))
RESULTS = ("run", "marked", "night", "cases", "hits")


def relabel(ids, new):
    Path("fix.csv").write_text("id,subject\n" + "".join(f"{each},{new}\n" for each in ids))
    assert gpuiris.relabel("g", "fix.csv") == len(ids)
    Path("fix.csv").unlink()


@pytest.fixture(scope="module")
def made():
    return []


@pytest.fixture(autouse=True)
def registry(here, made, small_calibration, monkeypatch):
    """Each test has a copy, so the gallery must find its results where they have been moved."""
    if not made:
        Path("first").mkdir()
        with chdir("first"):
            make_registry()
        made.append(Path("first").rename(here / "made"))
    monkeypatch.chdir(shutil.copytree(made[0], "site"))


def make_registry():
    """OLDNAME is in every result, and is then renamed NEWNAME. COPY is held for matching them."""
    enrol_population()
    admit(*NIGHT, output="night")
    admit(application("COPY", 50, visit=3))
    gpuiris.cases("g", "cases")
    gpuiris.dedup("g", "run", threshold=0.33)
    rows = [("OLDNAME", "P2", "same"), ("P3", "P4", "same", "ana", "", "unlike OLDNAME, P19")]
    gpuiris.recluster("g", "run", "marked", marks=write_marks("run/marks.csv", *rows))
    gpuiris.identify("g", PROBES, output="hits/h.csv", top=2, **SEARCH)
    relabel(NIGHT[0]["ids"], "NEWNAME")


def naming(name, folder="."):
    return sorted(str(path) for path, data in contents(folder).items() if name.encode() in data)


def erase(**options):
    return gpuiris.remove("g", **{"subject": "NEWNAME", "scrub_all": True} | options)


def test_the_gallery_names_its_results_and_a_late_scrub_finds_a_former_name(caplog):
    assert all(naming("OLDNAME", folder) for folder in RESULTS)
    assert erase(scrub_all=False) == 2
    assert all(str(Path(folder).absolute()) in caplog.text for folder in RESULTS)
    assert "may be the same person's, and are kept: 4 ('COPY')." in caplog.text
    gpuiris.dedup("g", "later", since="marked")
    assert not naming("OLDNAME", "later") and "notes are not handed on" in caplog.text
    with pytest.raises(InputError, match="nor the results have the subject 'NEWNAME'"):
        erase()
    assert not naming("OLDNAME") and not naming("NEWNAME")
    assert [row["subject"] for row in rows_of("night/decisions.csv")] == ["GUS", "FRAUD"]
    assert [row["candidate"] for row in rows_of("cases/cases.csv")] == ["P5", "[erased]"]
    assert [row["subject"] for row in rows_of("hits/h.status.csv")] == ["P1", "P1"]
    assert naming("FRAUD", "night/") and naming("unlike [erased]", "marked")


def test_a_subject_who_was_removed_by_id_is_known_to_the_results():
    gpuiris.remove("g", ["P19-19-0-L", "P19-19-0-R"])
    assert erase(subject="P19") == 0 and not naming("P19")
    assert CliRunner().invoke(app, ["remove", "g", "--scrub-all"]).exit_code == 0


def test_a_read_only_gallery_is_searched_without_being_told(monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr("gpuiris.gallery.state_files.write_json", refuse)
    gpuiris.identify("g", PROBES, output="h.csv", **SEARCH)
    assert rows_of("h.csv") and "--scrub-all will not know of h.csv" in caplog.text


def test_a_run_that_was_not_scrubbed_hands_on_its_notes_without_the_name():
    gpuiris.remove("g", subject="P19")
    gpuiris.dedup("g", "later", since="marked")
    assert naming("unlike OLDNAME, [erased]", "later") and not naming("P19", "later")


def test_an_erased_person_is_not_enrolled_again_unless_that_is_asked_for():
    erase()
    np.savez("again.npz", **together(NIGHT[0], application("HAL", 52)))
    printed = CliRunner().invoke(app, ["enroll", "g", "again.npz"]).output
    assert "Enrolled 2 " in printed and printed.count("--allow-erased") == 2
    assert not naming("OLDNAME", "g")
    assert gpuiris.enroll("g", NIGHT[0], allow_erased=True).enrolled == 2


def test_a_night_loses_the_right_rows():
    admit(covered(application("IDA", 53), eyes=2), application("P7", 54), output="first")
    admit(application("IDA", 53, visit=2), application("P7", 55), output="second")
    admit(application("GUEST", 53, visit=3), application("JO", 56), output="dry", dry_run=True)
    relabel(application("IDA", 53, visit=2)["ids"], "IVY")
    gpuiris.remove("g", subject="IVY")
    gpuiris.cases("g", "cases")
    first_namesake = gpuiris.show("g", "P7")["applications"][0]["application"]
    gpuiris.remove("g", application=first_namesake, scrub=["first", "second", "dry", "cases"])
    assert not naming("IDA") and not naming("P7-54") and not rows_of("first/decisions.csv")
    assert [row["subject"] for row in rows_of("cases/cases.csv")] == ["FRAUD", "COPY", "P7"]
    assert [row["subject"] for row in rows_of("second/decisions.csv")] == ["P7"]
    assert [row["candidate"] for row in rows_of("dry/decisions.csv")] == ["[erased]", ""]


def test_the_ids_of_probes_and_of_records_never_mix():
    def bare(visit, rows):
        return {name: VISITS[visit][name][rows] for name in ("codes", "masks")}

    gpuiris.enroll("numbered", bare(0, slice(20)))
    gpuiris.identify("numbered", bare(1, slice(9, None, -1)), output="n.csv", **SEARCH)
    before = rows_of("n.csv")
    gpuiris.remove("numbered", 7, scrub="n.csv")
    assert rows_of("n.csv") == [row for row in before if row["gallery_id"] != "7"] != before
    assert len(rows_of("n.status.csv")) == 10
    hits = contents("hits")
    with pytest.raises(NotScrubbedError, match="does not seem to have been made from"):
        gpuiris.remove("numbered", subject=3, scrub=["hits/h.csv", "n.csv"])
    assert contents("hits") == hits and "3" in [row["probe_id"] for row in rows_of("n.csv")]
    with pytest.raises(GalleryError, match="Nothing was removed"):
        gpuiris.remove("numbered", 4, scrub="night")


def test_tables_of_marks_are_scrubbed_however_saved_and_all_else_is_named():
    header, other = "Subject A,subject_b,mark,reviewer,note\r\n", "P3,P4,same,Zoë,\r\n"
    text = f"{header}oldname,P2,same,Zoë,\r\n{other}P5,P6,same,Lee,no, OLDNAME\r\n"
    clean = f"{header}{other}P5,P6,same,Lee,no,[erased]\r\n"
    forms = {
        "MARKS.CSV": lambda text: text.encode("utf-8-sig"),
        "excel.csv": lambda text: text.replace(",", ";").encode("cp1252"),
        "deeper/marks.tsv": lambda text: text.replace(",", "\t").encode("utf-16"),
    }
    Path("run/deeper").mkdir()
    for name, form in forms.items():
        Path("run", name).write_bytes(form(text))
    Path("run/quote.csv").write_text(f'{header}"P1,P2,same\r\nOLDNAME,P2,same\r\n')
    Path("run/mine.txt").write_text("OLDNAMES are of no concern")
    with zipfile.ZipFile("run/marks.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", "<t>OLDNAME</t>")
    gpuiris.export("g", "all.npz")
    shutil.move("cases", "moved")
    gpuiris.cases("g", "about NEWNAME")
    with pytest.raises(NotScrubbedError, match="Removed 2 records") as caught:
        erase()
    named = [Path(line.split()[0]).name for line in str(caught.value).splitlines()[1:]]
    assert sorted(named) == ["about", "all.npz", "cases", "marks.xlsx", "quote.csv"]
    assert all(Path("run", name).read_bytes() == form(clean) for name, form in forms.items())
    assert not naming("NEWNAME", "g") and not naming("NEWNAME", "about NEWNAME")
    gpuiris.export("g", "all.npz", overwrite=True)
    assert erase(subject="FRAUD", scrub_all=False, scrub="moved") == 2
    assert naming("FRAUD", "about NEWNAME") and erase(subject="FRAUD") == 0
    assert not naming("FRAUD")


def test_each_spelling_of_a_subject_goes_and_lookalikes_are_named(caplog):
    with writing(Path("g")) as writer:  # as release 0.2.0 stored them
        subjects = np.array([b"1001", b"1001.0", b"1001 ", b"01001"])
        writer.relabel(np.arange(4), subjects, np.ones(4, np.uint8))
        writer.relabel(np.array([4, 5]), np.array([b"1002.0"] * 2), np.array([1, 2], np.uint8))
        writer.commit("relabel")
    gpuiris.dedup("g", "floats", threshold=0.33)
    assert gpuiris.remove("g", subject=[1001, 1002]) == 5
    assert "'01001' is spelled much like" in caplog.text
    assert gpuiris.remove("g", subject=1002, scrub="floats") == 0 and not naming("1002.0", "floats")


def test_a_busy_result_is_named_and_the_next_removal_finishes_it():
    with locked(Path("marked")), pytest.raises(NotScrubbedError, match="Another process"):
        erase()
    gpuiris.remove("g", subject="P9")
    assert not naming("OLDNAME") and not naming("NEWNAME")


# Sweeps


def outcome(folders):
    return {
        path: data
        for folder in folders
        for path, data in contents(folder).items()
        if path.name != LOCK
    }


def restore(copy):
    for path in Path().iterdir():
        shutil.rmtree(path)
    shutil.copytree(copy, ".", dirs_exist_ok=True)


def out_of_room(action, moment):
    """Run `action` with a disk that is full from its `moment`-th sync on. False if it finished."""

    def sync(_):
        if next(calls) >= moment:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    calls = itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        try:
            action()
        except (OSError, NotScrubbedError) as error:
            if "No space" not in str(error):
                raise
            return True
    return False


def sweep(interrupt, action, syncs):
    """Yields after each interruption of `action`, which makes about so many `syncs`."""
    calls = syncs * (1 if interrupt is out_of_room else 8)
    stride = calls // MOMENTS if MOMENTS else 1
    for moment in itertools.count(stride // 2, stride):
        restore("../before")
        if not interrupt(action, moment):
            assert moment > stride
            return
        yield


@pytest.mark.parametrize("interrupt", [killed, out_of_room])
def test_an_interrupted_scrub_is_repeated_to_the_same_end(interrupt):
    def own(folder, files):
        """The tables, page and summary."""
        paths = (path for path in files if path.parent.name == folder and "marks" not in path.name)
        return {path: files[path] for path in paths}

    def state():
        changes = [(entry["command"], entry["counts"]) for entry in gpuiris.log("g")]
        return outcome(RESULTS), changes, outcome(["g/state"])

    shutil.copytree(".", "../before")
    old = outcome(RESULTS)
    erase()
    undisturbed = state()
    new = undisturbed[0]
    assert not naming("OLDNAME")
    for _ in sweep(interrupt, erase, 120):
        for folder in RESULTS[:-1]:
            assert RunFolder(Path(folder)).read_summary()
            assert any(own(folder, outcome([folder])) == own(folder, each) for each in (old, new))
        if state() != undisturbed:  # else it was killed as it ended, and the name occurs nowhere
            erase()
        assert state() == undisturbed and not naming("NEWNAME")


REPLACEMENTS = {
    "dedup": ("run", lambda: gpuiris.dedup("g", "run", threshold=0.3, overwrite=True)),
    "resume": ("run", lambda: gpuiris.dedup("g", "run", resume=True)),
    "recluster": ("marked", lambda: gpuiris.recluster("g", "run", "marked", overwrite=True)),
    "admit": ("night", lambda: admit(application("KIM", 57), output="night", overwrite=True)),
    "cases": ("cases", lambda: gpuiris.cases("g", "cases")),
    "identify": (
        "hits",
        lambda: gpuiris.identify("g", NIGHT[1], output="hits/h.csv", overwrite=True, **SEARCH),
    ),
}


# All the verbs replace their results by the same code, so a short sweep tries only two.
@pytest.mark.parametrize(
    ("verb", "interrupt"),
    [("dedup", killed), ("admit", out_of_room)]
    if MOMENTS
    else list(itertools.product(REPLACEMENTS, [killed, out_of_room])),
)
def test_results_are_replaced_whole(verb, interrupt):
    folder, action = REPLACEMENTS[verb]

    def tables():
        return {path: path.read_bytes() for path in Path(folder).glob("*.csv")}

    shutil.copytree(".", "../before")
    old = tables()
    action()
    new, files = tables(), set(outcome([folder]))
    assert new != old
    for _ in sweep(interrupt, action, 30):
        require_result(Path("hits/h.csv" if verb == "identify" else folder), gpuiris.Gallery("g"))
        assert tables() in (old, new)
        if verb in ("dedup", "recluster"):  # the checkpoint goes with the tables
            again = gpuiris.recluster("g", folder).summary
            stored = RunFolder(Path(folder)).read_summary()
            assert (again["threshold"], again["marks"]) == (stored["threshold"], stored["marks"])
        if Path(folder, "checkpoint/next/record.h5").exists():
            gpuiris.dedup("g", folder, resume=True)
        else:
            action()
        assert tables() == new and set(outcome([folder])) == files

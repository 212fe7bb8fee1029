import shutil
from pathlib import Path

import numpy as np
import pytest
from applicants import admit, application, enrol_population
from helpers import killed, people, write_marks

import gpuiris
from gpuiris.core.errors import BusyError, InputError, OutputError
from gpuiris.gallery.writer import writing

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.usefixtures("small_calibration"),
]

ENROL = '[[step]]\ncommand = "enroll"\ngallery = "g"\ninputs = "t.npz"\n'
REMOVE = '[[step]]\ncommand = "remove"\ngallery = "g"\n'
FAILING = '[[step]]\ncommand = "relabel"\ngallery = "g"\ntable = "fix.csv"\n'
DEDUP = '[[step]]\ncommand = "dedup"\ngallery = "g"\n'


@pytest.fixture(autouse=True)
def templates(here):
    np.savez("t.npz", **people(40))


def test_a_job_as_an_editor_on_windows_saves_it():
    search = (
        '[[step]]\ncommand = "identify"\ngallery = "g"\nprobes = ["t.npz"]\noutput = "$$é.csv"\n'
    )
    text = ENROL + search + 'threshold = 1\nmethod = "bloom"\noptions = {height = 6, share = 0.5}\n'
    Path("job.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    enrolment, found = gpuiris.run("job.toml")
    assert enrolment.enrolled == 40 and found.summary["method_settings"]["height"] == 6
    assert Path("$é.csv").exists()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (DEDUP, "step 2: 'output': Field required"),
        (DEDUP + 'output = "r"\ntreshold = 0.3', "'treshold': Extra inputs"),
        (DEDUP + 'output = "r"\nthreshold = "0,3"', "'threshold': Input should be a valid number"),
        (DEDUP + 'output = "r"\nthreshold = 3', "threshold must be a number from 0 to 1"),
        (DEDUP + 'output = "r"\nmethod = "quick"', "method must be one of"),
        (DEDUP + 'output = "r"\neyes = "three"', "eyes must be one of"),
        (DEDUP + 'output = "${day}"', "pass --var day=VALUE"),
        (DEDUP + "output = r", "is not TOML"),
        (DEDUP + 'output = "a\\u0000"', "is not a path"),
        (DEDUP + 'output = "~nobody-at-all/r"', "names no user's home"),
        (REMOVE, "remove needs one of"),
        (REMOVE + 'held_before = "last week"', "takes a date"),
        ('[[step]]\ncommand = "erase"', "command must be one of"),
    ],
)
def test_every_step_is_checked_before_the_first_runs(step, message):
    Path("job.toml").write_text(ENROL + step)
    with pytest.raises(InputError, match=message):
        gpuiris.run("job.toml")
    assert not Path("g").exists()


def test_a_job_runs_again_after_a_failed_step():
    steps = [
        ENROL,
        REMOVE + 'subject = "s0-000001"\n',
        DEDUP + 'output = "r"\nthreshold = 0.3\n',
        FAILING,
        '[[step]]\ncommand = "verify"\ngallery = "g"\nsubject = "x"\ninputs = "one.npz"\n',
    ]
    Path("job.toml").write_text("".join(steps))
    np.savez("one.npz", **people(2, visit=1))
    Path("fix.csv").write_text("id,subject\nnobody,x\n")
    for _ in range(2):
        with pytest.raises(InputError, match="no record 'nobody'"):
            gpuiris.run("job.toml")
    Path("fix.csv").write_text("id,subject\ns0-000000-L1,x\n")
    shutil.rmtree("g/index")
    *skipped, relabelled, verified = gpuiris.run(Path("job.toml").absolute())
    assert skipped == [None] * 3 and relabelled == 1 and verified
    with pytest.raises(InputError, match="is already in"):  # a finished job leaves no note
        gpuiris.run("job.toml")


def test_an_interrupted_search_is_resumed_and_new_input_is_not_skipped(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("job.toml").write_text(ENROL + DEDUP + 'output = "r"\nthreshold = 0.3\n')
    with monkeypatch.context() as patch:
        patch.setattr("gpuiris.linkage.dedup.deduplication.write_results", interrupt)
        with pytest.raises(KeyboardInterrupt):
            gpuiris.run("job.toml")
        shutil.copytree("g", "interrupted")
    skipped, result = gpuiris.run("job.toml")
    assert skipped is None and len(result.status) == 40
    shutil.rmtree("g")
    shutil.rmtree("r")
    shutil.copytree("interrupted", "g")
    np.savez("t.npz", **people(10, seed=1))
    assert gpuiris.run("job.toml")[0].templates == 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = []", "a job needs steps"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a" + ".a" * 400_000 + " = 1", "nested too deeply"),
    ],
    ids=["no steps", "nested lists", "nested keys"],
)
def test_files_that_are_no_job(text, message):
    Path("job.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        gpuiris.run("job.toml")


def test_another_writers_change_is_not_taken_for_the_steps():
    gpuiris.enroll("g", people(20, seed=1))
    Path("job.toml").write_text(ENROL)
    with writing(Path("g")), pytest.raises(BusyError):
        gpuiris.run("job.toml")
    gpuiris.enroll("g", people(10, seed=2))
    assert gpuiris.run("job.toml")[0].templates == 70


def test_a_job_is_killed_while_it_creates_its_gallery():
    Path("job.toml").write_text(ENROL + '[[step]]\ncommand = "info"\ngallery = "g"\n')
    gpuiris.run("job.toml")  # so that no child has to import anything
    skipped = set()
    for moment in range(0, 1000, 9):
        shutil.rmtree("g")
        if not killed(lambda: gpuiris.run("job.toml"), moment):
            break
        skipped.add(gpuiris.run("job.toml")[0] is None)
        assert len(gpuiris.Gallery("g")) == 40 and not list(Path("g/state").iterdir())
    assert skipped == {False, True}


def test_a_change_that_a_restore_has_undone_is_made_again():
    gpuiris.enroll("g", people(20, seed=1))
    shutil.copytree("g", "backup")
    Path("job.toml").write_text(ENROL + FAILING)
    with pytest.raises((OSError, InputError)):
        gpuiris.run("job.toml")
    shutil.move("g/state", "backup")
    shutil.rmtree("g")
    shutil.move("backup", "g")
    Path("fix.csv").write_text("id,subject\ns0-000000-L1,x\n")
    assert gpuiris.run("job.toml")[0].templates == 60


def test_an_output_that_the_job_never_began_is_not_its_own():
    gpuiris.enroll("g", "t.npz")
    Path("job.toml").write_text(DEDUP + 'output = "r"\nsince = "earlier"\n')
    with pytest.raises(InputError, match="not a finished run"):
        gpuiris.run("job.toml")
    gpuiris.dedup("g", "r", threshold=0.3)
    with pytest.raises(OutputError, match="holds a run"):
        gpuiris.run("job.toml")


@pytest.mark.parametrize("date", ["2999-01-31", "2999-01-31T08:00:00+01:00", '"2999-01-31"'])
def test_held_applicants_are_removed_by_a_date(date):
    enrol_population()
    admit(application("DAN", 6))
    Path("job.toml").write_text(f"{REMOVE}held_before = 2001-01-31\n{REMOVE}held_before = {date}\n")
    assert gpuiris.run("job.toml") == [0, 2]


def test_a_scrub_that_rewrites_an_earlier_steps_input_does_not_undo_the_jobs_progress():
    gpuiris.enroll("g", "t.npz")
    gpuiris.dedup("g", "r", threshold=0.3)
    write_marks(
        "r/marks.csv", ("s0-000001", "s0-000002", "same"), ("s0-000003", "s0-000004", "same")
    )
    decide = '[[step]]\ncommand = "decide"\ngallery = "g"\nmarks = "r/marks.csv"\n'
    Path("job.toml").write_text(decide + REMOVE + 'subject = "s0-000001"\nscrub = "r"\n' + FAILING)
    with pytest.raises((OSError, InputError)):
        gpuiris.run("job.toml")
    Path("fix.csv").write_text("id,subject\ns0-000000-L1,x\n")
    gpuiris.run("job.toml")
    commands = [entry["command"] for entry in gpuiris.log("g")]
    assert commands == ["enroll", "decide", "remove", "relabel"]

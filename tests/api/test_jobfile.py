import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import people

import gpuiris
from gpuiris.core.errors import InputError

pytestmark = pytest.mark.usefixtures("small_calibration")

ENROL = '[[step]]\ncommand = "enroll"\ngallery = "g"\ninputs = "t.npz"\n'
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
        '[[step]]\ncommand = "remove"\ngallery = "g"\nsubject = "s0-000001"\n',
        DEDUP + 'output = "r"\nthreshold = 0.3\n',
        '[[step]]\ncommand = "relabel"\ngallery = "g"\ntable = "fix.csv"\n',
        '[[step]]\ncommand = "verify"\ngallery = "g"\nsubject = "x"\ninputs = "one.npz"\n',
    ]
    Path("job.toml").write_text("".join(steps))
    np.savez("one.npz", **people(2, visit=1))
    Path("fix.csv").write_text("id,subject\nnobody,x\n")
    for _ in range(2):
        with pytest.raises(InputError, match="no record 'nobody'"):
            gpuiris.run("job.toml")
    Path("fix.csv").write_text("id,subject\ns0-000000-L1,x\n")
    *skipped, relabelled, verified = gpuiris.run("job.toml")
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

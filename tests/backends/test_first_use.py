"""Starting on a card: the trials of its routes, and what stops a run or sends it to the CPU."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from emulator import EmulatedCupy, Kernel, Stream
from helpers import people, wait_for

import gpuiris
from gpuiris import backends
from gpuiris.backends import installation
from gpuiris.backends.cuda import route_checks, trials
from gpuiris.backends.cuda.device import Device
from gpuiris.core.errors import BackendError, FaultyKernelError

pytestmark = pytest.mark.usefixtures("first_use")

# Stands in for the other process. Its second argument says what becomes of each route.
TRIAL = """
import json, os, sys, time
wanted, fates = map(json.loads, sys.argv[1:])
for kind, route in wanted:
    fate = fates.get(f"{kind} {route}", {"wgmma": 3e15, "mma.sync": 2e15, "__popc": 1e14}[route])
    if fate == "crash": os._exit(1)
    if fate == "hang": time.sleep(60)
    print("outcome:", json.dumps(fate), flush=True)
"""


class CUDARuntimeError(RuntimeError):
    """As CuPy's."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


ILLEGAL_ADDRESS = CUDARuntimeError(700, "cudaErrorIllegalAddress: an illegal memory access")


@pytest.fixture
def first_use(here, monkeypatch):
    """`choose` starts afresh, on a card whose trials have not been made."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(here))
    monkeypatch.setattr(backends, "attempt", backends.attempt.__wrapped__)
    monkeypatch.setattr(backends, "driver_facts", lambda: (13, 90))
    monkeypatch.setattr(installation, "driver_facts", lambda: (13, 90))
    backends._warn_if_unexpected.cache_clear()


def fake_trials(monkeypatch, fates):
    """Returns a list that gets the routes of each process that is started."""
    started = []

    def command(wanted):
        started.append(wanted)
        return [sys.executable, "-Sc", TRIAL, json.dumps(wanted), json.dumps(fates)]

    monkeypatch.setattr(trials, "_trial_command", command)
    monkeypatch.setattr(trials, "TRIAL_SECONDS", 1)
    return started


def verdicts(nvrtc=(13, 0)):
    cupy = EmulatedCupy(90)
    cupy.cuda.nvrtc.getVersion = lambda: nvrtc
    return trials.remembered_outcomes(Device(cupy))


def test_routes_that_crash_or_hang_in_their_trial_are_passed_over(monkeypatch):
    fates = {"screen wgmma": "crash", "roots mma.sync": "hang", "bound __popc": 4e15}
    started = fake_trials(monkeypatch, fates)
    monkeypatch.setitem(sys.modules, "cupy", EmulatedCupy(90))
    works, details = gpuiris.doctor()["cuda"]
    assert works
    assert (
        "screen: mma.sync 2e+15 bit products/s, __popc 1e+14 bit products/s, wgmma crashes"
        in details
    )
    assert "bound: __popc" in details and "exact: wgmma" in details and "mma.sync hangs" in details
    assert verdicts()["screen"]["wgmma"] == "crashes"
    # The route that hangs is waited for once, and the second use tries nothing.
    assert [wanted[0] for wanted in started] == [
        ["screen", "wgmma"],
        ["screen", "mma.sync"],
        ["roots", "__popc"],
    ]


def test_each_verdict_is_saved_at_once_and_a_hang_is_never_forgotten(monkeypatch):
    fates = {"screen wgmma": "hang", "roots mma.sync": "crash", "roots __popc": "fails: so"}
    fake_trials(monkeypatch, fates)
    first = trials._trial_command([["screen", "wgmma"]])
    monkeypatch.setattr(trials, "_trial_command", Mock(side_effect=[first, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        verdicts()
    started = fake_trials(monkeypatch, fates)
    for found in (verdicts(), verdicts()):
        assert found["screen"]["wgmma"] == "hangs" and found["roots"] == {}
    assert not any(["screen", "wgmma"] in wanted for wanted in started)


def test_a_card_that_is_full_leaves_no_verdict(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", EmulatedCupy(90, free_bytes=1000))
    trials.try_routes([["screen", "wgmma"], ["bound", "wgmma"]])
    assert capsys.readouterr().out == "outcome: null\n"
    started = fake_trials(monkeypatch, {"screen wgmma": None})
    assert not any(verdicts().values()) and len(started) == 1
    fake_trials(monkeypatch, {})
    assert verdicts()["screen"]["wgmma"] == 3e15


def test_a_trial_that_hangs_leaves_the_card_when_its_parent_goes():
    Path("cupy.py").write_text("import time\nopen('hanging', 'w').close()\ntime.sleep(60)")
    sys.path.insert(0, str(Path.cwd()))
    command = trials._trial_command([["screen", "wgmma"]])
    sys.path.pop(0)
    with psutil.Popen(command, stdin=subprocess.PIPE) as trial:
        wait_for(Path("hanging").exists, trial)
        trial.stdin.close()  # as the system does when the parent is killed
        assert trial.wait(20) == 1


def test_an_old_compiler_rules_wgmma_out_only_until_it_is_upgraded(monkeypatch, caplog):
    started = fake_trials(monkeypatch, {"exact mma.sync": "fails: an old compiler's error"})
    assert verdicts((12, 8))["screen"]["wgmma"] == "needs NVRTC 12.9"
    assert "has loaded 12.8" in caplog.text and "wgmma" not in str(started)
    fake_trials(monkeypatch, {})
    assert verdicts((12, 9))["exact"] == {"wgmma": 3e15, "mma.sync": 2e15, "__popc": 1e14}


def test_a_trial_checks_and_then_times(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", EmulatedCupy(90))
    monkeypatch.setattr(route_checks, "THOROUGH_TILES", (2, 3))
    monkeypatch.setattr(
        route_checks, "TIMED_TILES", {"screen": (1, 1), "exact": (1, 1), "roots": (8, 8)}
    )
    trials.try_routes([["screen", "wgmma"], ["exact", "wgmma"], ["roots", "mma.sync"]])
    rates = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(rates) == 3 and all(rate > 1e6 for rate in rates)
    assert "try_routes([['screen', 'wgmma']])" in trials._trial_command([["screen", "wgmma"]])[-1]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("right > similarity", "right < similarity", "`forest` give wrong results"),
        ("2 * __popc(", "__popc(", "No CUDA kernel for `exact` works"),
    ],
)
def test_a_broken_kernel_with_no_other_route_stops_the_run(right, wrong, message, monkeypatch):
    cupy = EmulatedCupy(75, edit=lambda code: code.replace(right, wrong))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(trials, "remembered_outcomes", lambda device: {})
    with pytest.raises(FaultyKernelError, match=message):
        backends.choose("auto")


def test_without_a_gpu_auto_says_why_and_cuda_does_not_fall_back(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cupy", None)
    backend, note = backends.choose("auto")
    assert backend.name == "cpu" and "not cuda: CuPy is not installed" in note
    assert not caplog.text
    with pytest.raises(BackendError, match="CuPy is not installed"):
        backends.choose("cuda")


@pytest.fixture
def cupy(monkeypatch):
    cupy = EmulatedCupy(90)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(trials, "remembered_outcomes", lambda device: {})
    return cupy


@pytest.mark.parametrize("error", [ILLEGAL_ADDRESS, ValueError("an illegal argument")])
@pytest.mark.parametrize("kernel", ["extend", "scan", "select_all_trees"])
def test_a_kernel_that_faults_stops_auto(kernel, error, cupy, monkeypatch):
    launch, faulted = Kernel.__call__, []

    def faulting(self, *arguments, **options):
        if faulted or self._name == kernel:
            faulted.append(self._name)  # as on a card, every later call fails too
            raise error
        launch(self, *arguments, **options)

    monkeypatch.setattr(Kernel, "__call__", faulting)
    with pytest.raises(FaultyKernelError, match="an illegal"):
        backends.choose("auto")
    works, detail = gpuiris.doctor()["cuda"]
    assert not works and "an illegal" in detail and "extra" not in detail


def test_a_fault_in_mid_run_is_named(cupy, monkeypatch):
    gpuiris.enroll("g", people(20))
    backend = backends.attempt("cuda")
    monkeypatch.setattr(backends, "attempt", lambda name: backend)
    monkeypatch.setattr(Stream, "synchronize", Mock(side_effect=ILLEGAL_ADDRESS))
    monkeypatch.setattr("emulator.Event.synchronize", Mock(side_effect=ILLEGAL_ADDRESS))
    with pytest.raises(FaultyKernelError, match="reports a fault: cudaErrorIllegalAddress"):
        gpuiris.dedup("g", threshold=0.3)


def test_a_full_card_is_passed_over_with_a_warning(cupy, caplog):
    cupy.free_bytes = 0
    assert backends.choose("auto")[0].name == "cpu"
    assert "A far slower backend" in caplog.text and "too little free memory" in caplog.text
    assert "extra" not in gpuiris.doctor()["cuda"][1]


BANNER = "=" * 64
WRAPPED = (
    f"\n{BANNER}\nFailed to import CuPy.\n\nOriginal error:\n  ImportError: no libcudart\n{BANNER}"
)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"raise ImportError({WRAPPED!r})", "(ImportError: no libcudart)"),
        ("import absent_dependency", "(No module named 'absent_dependency')"),
    ],
    ids=["library", "module"],
)
def test_a_broken_cupy_is_reported_by_its_cause(source, cause, here, monkeypatch, caplog):
    Path("cupy.py").write_text(source)
    monkeypatch.syspath_prepend(here)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    expected = f"CuPy cannot be imported {cause}; this driver and GPU need gpuiris's `cuda` extra"
    assert gpuiris.doctor()["cuda"] == (False, expected)
    assert backends.choose("auto")[0].name == "cpu" and expected in caplog.text

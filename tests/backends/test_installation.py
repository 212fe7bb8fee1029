"""Caches of compiled code, and the advice on what to install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpuiris
from gpuiris import backends
from gpuiris.backends import installation

CALLEE = "from gpuiris.backends.cpu.vectors import helper\n@helper\ndef value():\n    return {}\n"
CALLER = """from gpuiris.backends.cpu.callee import value
from gpuiris.backends.cpu.vectors import kernel
@kernel
def call():
    return value()
"""
RUN = "from gpuiris.backends.cpu.caller import call; print(call(), len(call.stats.cache_hits))"


def test_cached_kernels_follow_their_callees_and_need_no_writable_folder(here):
    shutil.copytree(Path(gpuiris.__file__).parent, "gpuiris", ignore=lambda *_: ["__pycache__"])
    folder = here / "gpuiris" / "backends" / "cpu"
    (folder / "caller.py").write_text(CALLER)
    # A file where a folder should be stops even root from writing.
    (here / "file").touch()
    environment = {"PATH": os.environ["PATH"], "HOME": str(here / "file")}

    def run(value):
        (folder / "callee.py").write_text(CALLEE.format(value))
        return subprocess.check_output([sys.executable, "-c", RUN], env=environment, text=True)

    assert [run(1), run(1), run(22)] == ["1 0\n", "1 1\n", "22 0\n"]
    shutil.rmtree(folder / "__pycache__")
    (folder / "__pycache__").touch()
    assert run(333) == "333 0\n"


def test_cupy_gets_a_private_cache_where_the_home_is_not_writable(here, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(here)})
    monkeypatch.setitem(sys.modules, "cupy", "cupy")
    assert installation.import_cupy() == "cupy" and "CUPY_CACHE_DIR" not in os.environ
    monkeypatch.setattr(os, "access", lambda path, mode: mode == os.F_OK)
    installation.import_cupy()
    assert Path(os.environ["CUPY_CACHE_DIR"]).stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("facts", "advice"),
    [
        ((13, 90), "`cuda` extra"),
        ((14, 120), "`cuda` extra"),
        ((12, 90), "`cuda12` extra"),
        ((13, 70), "`cuda12` extra"),
        ((11, 80), "update it"),
        (None, "no NVIDIA driver"),
    ],
)
def test_doctor_names_the_extra_that_fits_the_driver(facts, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(backends, "attempt", backends.attempt.__wrapped__)
    monkeypatch.setattr(installation, "driver_facts", lambda: facts)
    works, detail = gpuiris.doctor()["cuda"]
    assert not works and "CuPy is not installed" in detail and advice in detail

import csv
import io
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gpuiris

TABLES = ("pairs", "duplicates", "clusters", "conflicts", "status")
COMMAND = [sys.executable, "-m", "gpuiris"]


def people(count, **options):
    """Synthetic templates, unpacked; small unless `rows` and `columns` say otherwise."""
    arrays = gpuiris.synth(count=count, **{"rows": 16, "columns": 128, "rotation": 4, **options})
    columns = int(arrays.pop("columns"))
    for name in ("codes", "masks"):
        arrays[name] = np.unpackbits(arrays[name], axis=-1, count=columns).astype(bool)
    return arrays


def part(arrays, rows):
    return {name: array[rows] for name, array in arrays.items()}


def cli(*arguments, ok=True, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stderr
    return done


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def tables(folder):
    return {name: Path(folder, f"{name}.csv").read_bytes() for name in TABLES}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def pair_set(table):
    return {tuple(row.values()) for row in table}


def as_dict(hits):
    rows = list(zip(*(column.tolist() for column in hits.columns()), strict=True))
    found = {row[:2]: row[2:] for row in rows}
    assert len(found) == len(rows), "a pair is listed twice"
    return found


def hurried(*arguments, **options):
    """Start a command that saves its checkpoint after every batch."""
    script = "from gpuiris.search import checkpoint as c; c.SAVE_SECONDS = 0; "
    script += "from gpuiris.cli import main; main()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for(condition, *processes, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.stderr and process.stderr.read()
        time.sleep(0.02)


def parts_saved(folder):
    return len(list(Path(folder).glob("part-*.h5")))


def killed(action, moment):
    """Run `action` in a child that gets SIGKILL just before its `moment`-th call that opens,
    writes, syncs, renames or deletes a file. False if it finished first."""
    if not (child := os.fork()):
        names, calls = {"open", "write", "fsync", "replace", "unlink", "mkdir"}, itertools.count()
        lines = itertools.count()

        def count(frame, event, function):
            if event != "c_call" or function.__name__ not in names:
                return
            owner = function.__self__
            if isinstance(owner, str | io.StringIO):
                return
            # Most lines of a table go no further than its buffer.
            if isinstance(owner, io.TextIOWrapper) and next(lines) % 50:
                return
            if next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        status = 1
        try:
            sys.setprofile(count)
            action()
            status = 0
        finally:
            os._exit(status)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0

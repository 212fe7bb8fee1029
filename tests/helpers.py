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

TABLES = ("pairs", "duplicates", "doubtful", "clusters", "conflicts", "status", "subjects")
# The people whom the IITD database holds under two numbers.
TWICE = {
    ("008", "042"),
    ("012", "176"),
    ("053", "183"),
    ("074", "134"),
    ("094", "150"),
    ("140", "144"),
}
COMMAND = [sys.executable, "-m", "gpuiris"]


def people(count, **options):
    """Synthetic templates, unpacked; small unless `rows` and `columns` say otherwise."""
    arrays = gpuiris.synth(count=count, **{"rows": 16, "columns": 128, "rotation": 4, **options})
    columns = int(arrays.pop("columns"))
    for name in ("codes", "masks"):
        arrays[name] = np.unpackbits(arrays[name], axis=-1, count=columns).astype(bool)
    return arrays


def bits(seed, count, rows, columns):
    """Codes and masks with ties: relatives, copies, periodic codes, and empty and full masks."""
    random, shape = np.random.default_rng(seed), (count, rows, columns)
    flips = random.choice([0.05, 0.2, 0.5], (count, 1, 1))
    codes = (random.random(shape) < flips).cumsum(axis=-1) % 2 == 1
    masks = random.random(shape) < random.choice([0, 0.05, 0.6, 0.9, 1, 1], (count, 1, 1))
    for row in range(1, count):
        kind = random.integers(6)
        if kind == 0:
            codes[row] = np.arange(columns) // 2 % 2 == random.integers(2)
        elif kind < 3:
            noise = random.random((rows, columns)) < 0.25 * (kind - 1)
            codes[row] = np.roll(codes[random.integers(row)], random.integers(-5, 6), -1) ^ noise
    return codes, masks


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
            receiver = function.__self__
            if isinstance(receiver, str | io.StringIO):
                return
            # Most lines of a table go no further than its buffer.
            if isinstance(receiver, io.TextIOWrapper) and next(lines) % 50:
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


def real_eyes(path):
    """An IITD file's arrays, with `truth` naming each record's eye."""
    arrays, first = dict(np.load(path)), {later: earlier for earlier, later in TWICE}
    merged = [first.get(subject, subject) for subject in arrays["subjects"]]
    return arrays | {"truth": np.char.add(merged, arrays["eyes"])}


def write_marks(path, *rows):
    """Each row is two subjects and a mark, and then perhaps a reviewer, a time and a note."""
    with Path(path).open("w", encoding="utf-8", newline="") as stream:
        header = ("subject_a", "subject_b", "mark", "reviewer", "time", "note")
        csv.writer(stream).writerows([header, *rows])
    return path

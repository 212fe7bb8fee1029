"""Real processes killed at many moments, a full disk, and inputs that swamp the output."""

import itertools
import json
import os
import resource
import shutil
import signal
import traceback
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    cli,
    contents,
    hurried,
    killed,
    part,
    parts_saved,
    people,
    tables,
    wait_for,
)

import gpuiris
from gpuiris.core.errors import DamagedFileError, GalleryError, InputError, OutputError

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.usefixtures("small_calibration"),
]

ARRAYS = people(900, duplicates=0.2)
PROBES = part(people(900, visit=1), slice(None, None, 3))
FEW_PROBES = part(PROBES, [1, 50, 99, 150])  # two are of records that a change removes


def moments(stride):
    """Rising moments for a kill, at random gaps of up to `stride`."""
    return itertools.accumulate(np.random.default_rng(0).integers(1, stride + 1, 10_000), initial=0)


def state(path):
    try:
        count = gpuiris.info(path, verify=True)["templates"]
    except GalleryError as error:
        return "is not a gallery" in str(error) or error
    return count, list(gpuiris.identify(path, FEW_PROBES, threshold=0.3, method="bloom").hits)


CHANGES = {
    "create": lambda: gpuiris.enroll("g", part(ARRAYS, slice(300))),
    "append": lambda: gpuiris.enroll("g", part(ARRAYS, slice(300, 600))),
    "remove": lambda: gpuiris.remove("g", ARRAYS["ids"][[3, 297]]),
    "index": lambda: gpuiris.index("g", "bloom", options={"height": 6, "share": 1.0}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_killed_writer_leaves_the_old_gallery_or_the_new(change, here, small_segments):
    Path("before").mkdir()
    if change != "create":
        gpuiris.enroll("before", part(ARRAYS, slice(300)))
    old = state("before")
    shutil.copytree("before", "g")
    CHANGES[change]()
    new, seen = state("g"), []
    for moment in moments(3 if change == "index" else 5):
        shutil.rmtree("g")
        shutil.copytree("before", "g")
        if not killed(CHANGES[change], moment):
            break
        seen.append(state("g"))
        assert seen[-1] in (old, new)
        if change == "remove":  # the reader in `state` has cleared up
            on_disk = np.packbits(ARRAYS["codes"][3]).tobytes() in b"".join(contents("g").values())
            assert on_disk == (seen[-1] == old)
        if seen[-1] == old:
            CHANGES[change]()
        if change == "index":
            gpuiris.enroll("g", ARRAYS["codes"][:0])  # any writer clears the drafts of indexes
        assert state("g") == new and not list(Path("g").rglob("*.partial"))
        assert len(list(Path("g").glob("segment-*"))) == gpuiris.info("g")["segments"]
    assert len(seen) > 15 and old in seen and new in seen


@pytest.fixture
def gallery(here, small_segments, monkeypatch):
    monkeypatch.setattr("gpuiris.search.checkpoint.SAVE_SECONDS", 0)
    gpuiris.enroll("g", part(ARRAYS, slice(600)))


@pytest.mark.parametrize("method", ["exhaustive", "bloom", "cascade", "nightly"])
def test_a_killed_deduplication_resumes_to_the_same_tables(method, gallery):
    settings = {"method": method, "threshold": 0.3, "max_shift": 8}
    if method == "nightly":
        gpuiris.dedup("g", "earlier", threshold=0.3, max_shift=8)
        gpuiris.enroll("g", part(ARRAYS, slice(600, None)))
        settings = {"since": "earlier"}
    gpuiris.dedup("g", "whole", **settings)
    saved = set()
    for moment in moments(60):
        shutil.rmtree("run", ignore_errors=True)
        if not killed(lambda: gpuiris.dedup("g", "run", **settings), moment):
            break
        saved.add(parts_saved("run/checkpoint"))
        assert not Path("run/summary.json").exists() or tables("run") == tables("whole")
        for path in Path("run").glob("*.csv"):
            assert path.read_bytes() == Path("whole", path.name).read_bytes()
        gpuiris.dedup("g", "run", resume=True, **settings)
        assert tables("run") == tables("whole")
    assert len(saved) > 5


def test_a_killed_identification_resumes_to_the_same_tables(gallery):
    def search(output, probes=PROBES, top=2, **options):
        return gpuiris.identify("g", probes, output=output, top=top, **options)

    def written(name):
        return [Path(f"{name}{suffix}").read_bytes() for suffix in (".csv", ".status.csv")]

    search("whole.csv")
    resumed = 0
    for moment in moments(20):
        if not killed(lambda m=moment: search(f"{m}.csv"), moment):
            break
        if parts_saved(f"{moment}.csv.checkpoint") and not Path(f"{moment}.status.csv").exists():
            resumed += 1
            with pytest.raises(OutputError, match="--resume"):
                search(f"{moment}.csv")
            for other in ({"probes": part(PROBES, slice(None, None, -1))}, {"top": 3}):
                with pytest.raises(InputError, match="other probes or another --top"):
                    search(f"{moment}.csv", resume=True, **other)
        if not Path(f"{moment}.csv").exists():
            search(f"{moment}.csv", resume=True)
            assert not Path(f"{moment}.csv.checkpoint").exists()
        assert written(moment) == written("whole")
    assert resumed > 3


def _interrupted(monkeypatch, **settings):
    def stop(_, rows, *rest):
        if rows > 300:
            raise KeyboardInterrupt
        add(_, rows, *rest)

    add = gpuiris.search.checkpoint.Checkpoint.add
    with monkeypatch.context() as patch:
        patch.setattr("gpuiris.search.checkpoint.Checkpoint.add", stop)
        with pytest.raises(KeyboardInterrupt):
            gpuiris.dedup("g", "run", **settings)


@pytest.mark.parametrize("method", ["exhaustive", "bloom", "cascade"])
def test_an_append_does_not_void_a_checkpoint(method, gallery, monkeypatch):
    gpuiris.dedup("g", "whole", method=method, fpir=1e-9)
    _interrupted(monkeypatch, method=method, fpir=1e-9)
    gpuiris.enroll("g", part(ARRAYS, slice(600, None)))
    with pytest.raises(InputError, match="was started with max_shift = 16"):
        gpuiris.dedup("g", "run", resume=True, max_shift=8)
    with pytest.raises(InputError, match="not a finished run"):
        gpuiris.dedup("g", since="run")
    resumed = gpuiris.dedup("g", "run", resume=True).summary
    assert tables("run") == tables("whole")
    assert resumed["workload"] == json.loads(Path("whole/summary.json").read_text())["workload"]


def test_a_resumed_run_drops_removed_records_and_checks_its_parts(gallery, monkeypatch):
    first = gpuiris.dedup("g", threshold=0.3).pairs
    _interrupted(monkeypatch, threshold=0.3)
    gpuiris.remove("g", [first.id_a[0], first.id_b[-1]])
    path = next(path for path in Path("run/checkpoint").glob("part*") if path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(DamagedFileError, match="Delete it and use --resume"):
        gpuiris.dedup("g", "run", resume=True)
    path.unlink()
    gpuiris.dedup("g", "run", resume=True)
    assert len(gpuiris.dedup("g", "whole", threshold=0.3).pairs) <= len(first) - 2
    assert tables("run") == tables("whole")


def test_signals_to_the_command(here, small_segments):
    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    gpuiris.enroll("g", people(6000, duplicates=0.1))
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        saved = parts_saved("run/checkpoint")
        process = hurried("dedup", "g", "-o", "run", "--resume", preexec_fn=interruptible)
        wait_for(lambda before=saved: parts_saved("run/checkpoint") >= before + 3, process)
        process.send_signal(stop)
        message = process.communicate(timeout=20)[1]
        assert process.returncode and "Traceback" not in message
        assert not Path("run/summary.json").exists()
        assert ("--resume" in message) == (stop != signal.SIGKILL)
        assert "--resume" in cli("dedup", "g", "-o", "run", ok=False).stderr
    cli("dedup", "g", "-o", "run", "--resume")
    gpuiris.dedup("g", "whole")
    assert tables("run") == tables("whole")


def test_readers_beside_a_live_writer_see_whole_snapshots(here, small_segments):
    arrays = people(2400, duplicates=0)
    gpuiris.enroll("g", part(arrays, slice(100)))
    probes = part(arrays, slice(0, None, 25))
    may_write, let_write = os.pipe()
    if not (writer := os.fork()):
        try:
            os.close(let_write)
            for first in range(100, 2400, 100):
                os.read(may_write, 1)  # each change starts as a search does
                gpuiris.enroll("g", part(arrays, slice(first, first + 100)))
                gpuiris.remove("g", arrays["ids"][[first - 100, first - 50]])
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    sizes = set()
    while not os.waitpid(writer, os.WNOHANG)[0]:
        os.write(let_write, b".")
        status = gpuiris.identify("g", probes, threshold=0.2, method="bloom").status.status
        # Of each append's four probes, the second and fourth stay, and the others go together.
        found = (status == "match").reshape(24, 4)
        appends = found[:, 1].sum()
        assert (found[:, :2] == found[:, 2:]).all() and found[:appends, 1].all()
        assert not found[appends:].any() and not found[: max(appends - 2, 0), 0].any()
        sizes.add(appends)
    assert len(sizes) > 5 and gpuiris.info("g", verify=True)["templates"] == 2400 - 46


def test_a_full_disk(gallery):
    def limited(size):
        return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}

    np.savez("more.npz", **part(ARRAYS, slice(600, None)))
    gpuiris.dedup("g", "whole", threshold=0.42)
    gpuiris.index("g", "bloom")
    before = contents("g")
    for command in (
        ["enroll", "g", "more.npz"],
        ["enroll", "new", "more.npz"],
        ["remove", "g", ARRAYS["ids"][0]],
        ["index", "g", "--method", "bloom"],
    ):
        for size in (100, 100_000):
            assert "File too large" in cli(*command, ok=False, **limited(size)).stderr
            assert contents("g") == before and not Path("new").exists()
    cli("dedup", "g", "-o", "run", "--threshold", 0.42, ok=False, **limited(60_000))
    assert not Path("run/summary.json").exists()
    cli("dedup", "g", "-o", "run", "--resume")
    assert tables("run") == tables("whole")


def test_a_flood_of_copies_takes_bounded_memory(here, monkeypatch):
    """With every piece made small, 600 copies stand for a flood of many millions of pairs."""
    for name, value in {
        "search.tasks.BATCH_PROBES": 16,
        "search.checkpoint.PART_HITS": 4096,
        "linkage.evidence.weighing.PASS_PAIRS": 4096,
        "core.spool.MAX_HELD_BYTES": 0,
    }.items():
        monkeypatch.setattr(f"gpuiris.{name}", value)
    arrays = people(1000, duplicates=0)
    rows = np.sort(np.random.default_rng(0).choice(1000, 600, replace=False))
    for name in ("codes", "masks"):
        arrays[name][rows] = arrays[name][0]
    gpuiris.enroll("g", {name: arrays[name] for name in ("codes", "masks")})
    gpuiris.enroll("warm", ARRAYS)
    gpuiris.dedup("warm", "warm-run")  # so that imports and compilation are not counted
    gpuiris.compare("0", "1", "g")  # nor the calibration
    tracemalloc.start()
    counts = gpuiris.dedup("g", "run").summary["counts"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    members = np.union1d(rows, [0])
    clusters = np.loadtxt("run/clusters.csv", int, delimiter=",", skiprows=1)
    assert clusters.tolist() == [[member, 1] for member in members]
    assert counts["pairs"] == counts["duplicates"] == len(members) * (len(members) - 1) // 2
    assert peak < 60 * counts["pairs"]  # their evidence alone, if held at once, takes 81 each

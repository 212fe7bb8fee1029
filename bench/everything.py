"""Times every command and API verb, and every method on every backend that works here.

Each set is timed small and large, with one probe and with as many as fit in a few seconds. A
command is timed from start to exit; a verb in this process, after its kernels have been loaded.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record, command, flags
from gpuiris.methods import METHODS, USUAL_METHODS

SEED = 2718
SMALL = 1000
MOST_PROBES = 4096
APPLICANTS = 100
BATCH_SECONDS = {"numpy": 0.5, "cpu": 4, "cuda": 4}
# The options of `synth`, and the share of --large that the set's large gallery has.
SETS: dict[str, tuple[dict[str, Any], float]] = {
    "clean 20x512": ({}, 1),
    "masked 20x512": ({"hard": True}, 0.02),
    "clean 64x256": ({"rows": 64, "columns": 256}, 0.02),
    "masked 13x333": ({"rows": 13, "columns": 333, "hard": True}, 0.02),
}
SLOW_TO_BUILD, MOST_FOR_THOSE = ("kmeans", "wavelet"), 100_000  # a million take them minutes


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _templates(name: str, count: int, **options: Any) -> dict[str, Any]:
    """A masked set loses a further sector of up to 45% of each eye."""
    arrays = gpuiris.synth(count=count, seed=SEED, **SETS[name][0], **options)
    if name.startswith("masked"):
        random, size = np.random.default_rng([SEED, count]), arrays["masks"].shape[2]
        columns = (np.arange(size) + random.integers(size, size=(count, 1))) % size
        hidden = columns < random.uniform(0, 0.45 * size, (count, 1))
        arrays["masks"] = arrays["masks"] * ~hidden[:, None]
        arrays["masks"][:, 0, 0] |= 0x80
    return arrays


@dataclass(frozen=True)
class Timer:
    """Adds rows that share `facts`."""

    record: Record
    facts: dict[str, Any]

    def both(self, verb: str, *arguments: Any, undo: Any = None, **options: Any) -> None:
        """Time a command and then its verb. `undo` takes back what the first one did."""
        timing = command(verb, *arguments, *flags(**options))
        if undo:
            undo()
        seconds = _seconds(lambda: getattr(gpuiris, verb)(*arguments, **options))
        shown = {name: options[name] for name in ("method", "backend", "top") if name in options}
        self.record.add(
            **self.facts, verb=verb, **shown, command_seconds=timing.seconds, api_seconds=seconds
        )

    def apart(self, verb: str, arguments: list[Any], call: Callable[[], Any]) -> None:
        """Time a command and then `call`, which does the like to other records."""
        timing = command(verb, *arguments)
        self.record.add(
            **self.facts, verb=verb, command_seconds=timing.seconds, api_seconds=_seconds(call)
        )

    def about(self, **facts: Any) -> "Timer":
        return Timer(self.record, self.facts | facts)


def _erase(*names: str) -> Callable[[], None]:
    def erase() -> None:
        for name in names:
            shutil.rmtree(name) if Path(name).is_dir() else Path(name).unlink(missing_ok=True)

    return erase


def _searches(timer: Timer, probes: dict[str, Any], method: str, backend: str) -> None:
    settings: dict[str, Any] = {"method": method, "backend": backend}

    def saved(count: int) -> str:
        np.savez("p.npz", **{k: a[:count] if a.ndim else a for k, a in probes.items()})
        return "p.npz"

    def seconds(count: int) -> float:
        return _seconds(partial(gpuiris.identify, "g", saved(count), **settings))

    # The first search calibrates, tunes and indexes.
    timer.record.add(**timer.facts, verb="first identify", **settings, api_seconds=seconds(1))
    one, few = seconds(1), seconds(64)
    most = int(np.clip(63 * BATCH_SECONDS[backend] / max(few - one, 1e-3), 64, MOST_PROBES))
    for count in (1, most):
        timer.about(probes=count).both(
            "identify", "g", saved(count), output="h.csv", overwrite=True, **settings
        )


def search_set(record: Record, name: str, size: int, methods: list[str]) -> None:
    timer = Timer(record, {"set": name, "templates": size})
    np.savez("t.npz", **_templates(name, size))
    probes = _templates(name, MOST_PROBES, visit=1)
    timer.both("enroll", "g", "t.npz", undo=_erase("g"))
    for backend, (works, _) in gpuiris.doctor().items():
        if works and (backend != "numpy" or size == SMALL):
            # The reference builds the same indexes far more slowly, and does so on one set.
            if backend != "numpy" or SETS[name][1] == 1:
                _erase("g/index")()
            for method in methods:
                if size <= MOST_FOR_THOSE or method not in SLOW_TO_BUILD:
                    _searches(timer, probes, method, backend)
    for method in USUAL_METHODS if size <= 50 * SMALL else ():
        if size == SMALL or METHODS[method].indexed:
            timer.both("dedup", "g", output="run", overwrite=True, method=method)


def upkeep(record: Record, size: int) -> None:
    """The verbs that do not search, on the gallery that `search_set` left."""
    timer, first = Timer(record, {"set": next(iter(SETS)), "templates": size}), f"s{SEED}-000000"
    timer.both("info", "g")
    timer.about(verify=True).both("info", "g", verify=True)
    timer.both("index", "g", method="cascade")
    timer.both("export", "g", "e.npz", undo=_erase("e.npz"))
    _erase("e.npz")()
    left, right = f"{first}-L1", f"{first}-R1"
    timer.apart("compare", ["g", left, right], lambda: gpuiris.compare(left, right, "g"))
    timer.apart("remove", ["g", left], lambda: gpuiris.remove("g", right))


def registry(record: Record, size: int) -> None:
    """The verbs of a registry's daily work, on the same gallery."""
    timer = Timer(record, {"set": next(iter(SETS)), "templates": size})
    subjects = [f"s{SEED}-{number:06}" for number in range(1, 7)]
    gpuiris.synth("visit.npz", count=4, seed=SEED, visit=1)
    with np.load("visit.npz") as visit:
        second_person = {name: array[2:] if array.ndim else array for name, array in visit.items()}
    np.savez("visitor.npz", **second_person)
    timer.both("verify", "g", subjects[0], "visitor.npz")
    timer.both("show", "g", subjects[0])
    timer.both("log", "g")
    timer.both("repair", "g")
    for number, name in enumerate(("command", "function")):
        marks = f"subject_a,subject_b,mark\n{subjects[0]},{subjects[1 + number]},different\n"
        Path(f"marks-{name}.csv").write_text(marks)
        Path(f"labels-{name}.csv").write_text(f"id,subject\n{subjects[3]}-L1,{name}\n")
        gpuiris.synth(f"applicants-{name}.npz", count=2 * APPLICANTS, seed=SEED + 1 + number)
    timer.apart(
        "decide", ["g", "marks-command.csv"], lambda: gpuiris.decide("g", "marks-function.csv")
    )
    timer.apart(
        "relabel", ["g", "labels-command.csv"], lambda: gpuiris.relabel("g", "labels-function.csv")
    )
    # An admission's threshold is stricter than a search's, so the first one tunes its own index.
    gpuiris.admit("g", "visitor.npz", method="cascade", dry_run=True)
    timer.about(people=APPLICANTS).apart(
        "admit",
        ["g", "applicants-command.npz", "-o", "admitted", "--method", "cascade"],
        lambda: gpuiris.admit("g", "applicants-function.npz", method="cascade"),
    )
    timer.about(subject=True).apart(
        "remove", ["g", "--subject", subjects[4]], lambda: gpuiris.remove("g", subject=subjects[5])
    )


def others(record: Record) -> None:
    """The verbs that take no gallery of a set, and the first use after installing."""
    from PIL import Image

    timer = Timer(record, {})
    timer.both("doctor")
    for count in (SMALL, 100_000):
        timer.about(templates=count).both("synth", "t.npz", count=count, overwrite=True)
    Path("strips").mkdir()
    for number in range(SMALL):
        strip = np.random.default_rng([SEED, number]).integers(0, 256, (64, 512), np.uint8)
        Image.fromarray(strip).save(f"strips/{number}.png")
    timer.about(templates=SMALL).both("encode", "strips", output="s.npz", overwrite=True)
    gpuiris.synth("t.npz", count=2000, captures=4, seed=SEED, overwrite=True)
    timer = timer.about(templates=2000)
    timer.both("evaluate", "t.npz", output="evaluation", overwrite=True)
    steps = '[[step]]\ncommand="enroll"\ninputs="t.npz"\n[[step]]\ncommand="dedup"\noutput="run"'
    Path("job.toml").write_text(f'gallery="g"\n{steps}')
    timer.both("run", "job.toml", undo=_erase("g", "run"))
    timer.both("recluster", "g", "run", output="again", overwrite=True, threshold=0.3)
    timer.about(templates=20_000_000).both("plan", 20_000_000)
    timer.about(templates=20_000).both("demo", "demo", undo=_erase("demo"))
    for method in USUAL_METHODS:
        line = ("dedup", "g", "-o", "run", "--overwrite", "--method", method)
        fresh = os.environ | {"NUMBA_CACHE_DIR": str(Path(f"compiled-{method}").absolute())}
        command(*line)
        extra = command(*line, environment=fresh).seconds - command(*line).seconds
        record.add(verb="first compilation", method=method, command_seconds=extra)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=1_000_000, help="the largest gallery")
    parser.add_argument("--methods", nargs="*", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--output", type=Path, default=RESULTS / "everything.json")
    arguments = parser.parse_args()
    record = Record(arguments.output.absolute())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        others(record)
    for name, (_, share) in SETS.items():
        for size in (SMALL, round(share * arguments.large)):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                search_set(record, name, size, arguments.methods)
                if share == 1:
                    upkeep(record, size)
                    registry(record, size)


if __name__ == "__main__":
    main()

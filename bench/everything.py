"""Times every command and API verb, and every method on every fast backend that works here.

The clean set is timed small and large, and the others at one size: with one probe, and with as many
as fit in a few seconds. A command is timed from start to exit; a verb in this process, after its
kernels have been loaded. Times are CPU seconds over all threads.
"""

import argparse
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record, command, cpu_seconds, flags
from bench.register import arrays_of, hold, people
from gpuiris.core.records import Records
from gpuiris.core.templates import Templates
from gpuiris.methods import METHODS, USUAL_METHODS

SEED = 31415
SMALL, MEDIUM = 1000, 20_000
MOST_PROBES = 4096
APPLICANTS, CLEARED = 100, 10  # people in a night, and in a table of marks
RECORDS_PER_HELD = 50  # enrolled records for each held application
BATCH_CPU_SECONDS = 2
CLEAN = "clean 20x512"
SETS: dict[str, dict[str, Any]] = {  # the options of `synth`
    CLEAN: {},
    "masked 20x512": {"hard": True},
    "clean 64x256": {"rows": 64, "columns": 256},
    "masked 13x333": {"rows": 13, "columns": 333, "hard": True},
}
SLOW_TO_BUILD, MOST_FOR_THOSE = ("kmeans", "wavelet"), 100_000  # a million take them minutes
PARTS = ["small", "large", "dedup", "sets", "others"]


def _synthetic(name: str, count: int, **options: Any) -> dict[str, Any]:
    """A masked set loses a further sector of up to 45% of each eye."""
    arrays = gpuiris.synth(count=count, seed=SEED, **SETS[name], **options)
    if name.startswith("masked"):
        random, size = np.random.default_rng([SEED, count]), arrays["masks"].shape[2]
        columns = (np.arange(size) + random.integers(size, size=(count, 1))) % size
        hidden = columns < random.uniform(0, 0.45 * size, (count, 1))
        arrays["masks"] = arrays["masks"] * ~hidden[:, None]
        arrays["masks"][:, 0, 0] |= 0x80
    return arrays


def _spliced_people(count: int, seed: int) -> Records:
    """Of the clean set's kind. Splicing is far faster than `synth`."""
    donors = gpuiris.synth(count=4096, seed=SEED + 1)
    return people(Templates(donors["codes"], donors["masks"], 512), count, seed)


def _enrolled(name: str, size: int) -> dict[str, Any]:
    arrays = _synthetic(name, min(size, MEDIUM))
    if size <= MEDIUM:
        return arrays
    more = arrays_of(_spliced_people((size - MEDIUM) // 2, 1))
    return {
        key: arrays[key] if key == "columns" else np.concatenate([arrays[key], more[key]])
        for key in more
    }


@dataclass(frozen=True)
class Timer:
    """Adds rows that share `facts`."""

    record: Record
    facts: dict[str, Any]

    def both(self, verb: str, *arguments: Any, undo: Any = None, **options: Any) -> None:
        """Time a command and then its verb. `undo` takes back what the first one did."""
        shown = {key: options[key] for key in options.keys() - {"output", "overwrite"}}
        call = partial(getattr(gpuiris, verb), *arguments, **options)
        self.about(**dict(sorted(shown.items()))).apart(
            verb, [*arguments, *flags(**options)], call, undo
        )

    def apart(
        self, verb: str, arguments: list[Any], call: Callable[[], Any], undo: Any = None
    ) -> None:
        """Time a command and then `call`, which does the like to other records."""
        timing = command(verb, *arguments)
        if undo:
            undo()
        self.record.add(
            verb=verb,
            **self.facts,
            command=timing.cpu_seconds,
            api=round(cpu_seconds(call), 3),
            private_gb=timing.private_gb,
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
        return cpu_seconds(partial(gpuiris.identify, "g", saved(count), **settings))

    # The first search calibrates, tunes and indexes.
    timer.record.add(verb="first identify", **timer.facts, **settings, api=seconds(1))
    one, few = seconds(1), seconds(16)
    most = int(np.clip(15 * BATCH_CPU_SECONDS / max(few - one, 1e-3), 16, MOST_PROBES))
    for count in (1, most):
        timer.about(probes=count).both(
            "identify", "g", saved(count), output="h.csv", overwrite=True, **settings
        )


def searches(timer: Timer, name: str, size: int, methods: list[str]) -> None:
    """Leaves the gallery `g`."""
    np.savez("t.npz", **_enrolled(name, size))
    timer.both("enroll", "g", "t.npz", undo=_erase("g"))
    _erase("t.npz")()
    probes = _synthetic(name, MOST_PROBES, visit=1)
    for backend, (works, _) in gpuiris.doctor().items():
        if works and backend != "numpy":  # the reference is not meant to be fast
            _erase("g/index")()
            for method in methods:
                if size <= MOST_FOR_THOSE or method not in SLOW_TO_BUILD:
                    _searches(timer, probes, method, backend)


def dedups(timer: Timer, size: int) -> None:
    """With the threshold calibrated and the indexes built."""
    gpuiris.enroll("g", _synthetic(CLEAN, size))
    for method in ("cascade", "sieve", "bloom"):
        gpuiris.index("g", method)
        timer.both("dedup", "g", output="run", overwrite=True, method=method)
    timer.both("dedup", "g", output="run", overwrite=True, method="cascade", evasion=True)
    timer.both("recluster", "g", "run", output="again", overwrite=True, threshold=0.3)


def _subject(number: int) -> str:
    return f"s{SEED}-{number:06}"


def upkeep(timer: Timer) -> None:
    """The verbs that do not search, on the gallery that `searches` left."""
    timer.both("info", "g")
    timer.both("info", "g", verify=True)
    timer.both("export", "g", "e.npz", undo=_erase("e.npz"))
    _erase("e.npz")()
    left, right = f"{_subject(400)}-L1", f"{_subject(400)}-R1"
    timer.apart("compare", ["g", left, right], lambda: gpuiris.compare(left, right, "g"))
    timer.apart("remove", ["g", left], lambda: gpuiris.remove("g", right))


def _night(timer: Timer, first_seed: int) -> None:
    for seed in range(first_seed, first_seed + 3):
        gpuiris.synth(f"applicants-{seed}.npz", count=2 * APPLICANTS, seed=seed)
    # The first night indexes whatever has changed, which later ones need not.
    gpuiris.admit("g", f"applicants-{first_seed}.npz", method="cascade")
    timer.about(people=APPLICANTS, method="cascade").apart(
        "admit",
        ["g", f"applicants-{first_seed + 1}.npz", "-o", f"night-{seed}", "--method", "cascade"],
        lambda: gpuiris.admit("g", f"applicants-{seed}.npz", output=f"n{seed}", method="cascade"),
    )


def _clear_lookalikes(timer: Timer) -> None:
    """`decide`, with marks that let held applicants be enrolled."""
    again = gpuiris.synth(count=4 * CLEARED, seed=SEED, visit=1, duplicates=0)
    renamed = {name: np.strings.add("again-", again[name]) for name in ("ids", "subjects")}
    pairs = gpuiris.admit("g", again | renamed, method="cascade").duplicates
    marks = [f"{pair['subject_a']},{pair['subject_b']},different\n" for pair in pairs]
    for name, lines in (("command", marks[:CLEARED]), ("function", marks[CLEARED:])):
        Path(f"marks-{name}.csv").write_text("".join(["subject_a,subject_b,mark\n", *lines]))
    before = len(gpuiris.Gallery("g"))
    timer.about(marks=CLEARED).apart(
        "decide", ["g", "marks-command.csv"], lambda: gpuiris.decide("g", "marks-function.csv")
    )
    assert len(gpuiris.Gallery("g")) > before + 2 * CLEARED


def registry(timer: Timer, size: int) -> None:
    """The verbs of a registry's daily work, on the same gallery."""
    gpuiris.synth("visitor.npz", count=2, seed=SEED, visit=1)
    timer.both("verify", "g", _subject(0), "visitor.npz")
    _night(timer.about(held=0), SEED + 10)

    held = size // RECORDS_PER_HELD
    hold(Path("g"), _spliced_people(held, 2))
    timer = timer.about(held=held)
    _night(timer, SEED + 20)
    timer.both("cases", "g", output="cases", overwrite=True)
    timer.both("show", "g", _subject(0))
    timer.both("log", "g")
    timer.both("repair", "g")
    _clear_lookalikes(timer)
    for name in ("command", "function"):
        Path(f"labels-{name}.csv").write_text(f"id,subject\n{_subject(401)}-L1,{name}\n")
    timer.apart(
        "relabel", ["g", "labels-command.csv"], lambda: gpuiris.relabel("g", "labels-function.csv")
    )
    timer.about(subject=True, scrub_all=True).apart(
        "remove",
        ["g", "--subject", _subject(402), "--scrub-all"],
        lambda: gpuiris.remove("g", subject=_subject(403), scrub_all=True),
    )
    timer.both(
        "remove",
        "g",
        held_before="2999-01-01",
        undo=lambda: hold(Path("g"), _spliced_people(held, 3)),
    )


def others(record: Record) -> None:
    """The verbs that take no gallery of a set, and the first use after installing."""
    from PIL import Image

    timer = Timer(record, {})
    timer.both("doctor")
    timer.both("synth", "t.npz", count=MEDIUM, overwrite=True)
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
    timer.about(templates=20_000_000).both("plan", 20_000_000)
    record.add(verb="demo", command=command("demo", "demo").cpu_seconds)
    line = ("dedup", "g", "-o", "run", "--overwrite", "--method", "cascade")
    fresh = os.environ | {"NUMBA_CACHE_DIR": str(Path("compiled").absolute())}
    command(*line)
    extra = command(*line, environment=fresh).cpu_seconds - command(*line).cpu_seconds
    record.add(verb="first compilation", method="cascade", command=extra)


@contextmanager
def _in_empty_folder(record: Record, name: str, size: int) -> Iterator[Timer]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield Timer(record, {"set": name, "templates": size})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--large", type=int, default=1_000_000, help="the largest gallery")
    parser.add_argument("--methods", nargs="*", choices=list(METHODS), default=USUAL_METHODS)
    parser.add_argument("--output", type=Path, default=RESULTS / "everything.json")
    arguments = parser.parse_args()
    logging.getLogger("gpuiris").setLevel(logging.ERROR)
    record, parts = Record(arguments.output.absolute()), arguments.parts
    for part, size in (("small", SMALL), ("large", arguments.large)):
        if part in parts:
            with _in_empty_folder(record, CLEAN, size) as timer:
                searches(timer, CLEAN, size, arguments.methods)
                registry(timer, size)
                upkeep(timer)
    for size in (SMALL, MEDIUM) if "dedup" in parts else ():
        with _in_empty_folder(record, CLEAN, size) as timer:
            dedups(timer, size)
    for name in [name for name in SETS if name != CLEAN] if "sets" in parts else ():
        with _in_empty_folder(record, name, MEDIUM) as timer:
            searches(timer, name, MEDIUM, arguments.methods)
    if "others" in parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            others(record)


if __name__ == "__main__":
    main()

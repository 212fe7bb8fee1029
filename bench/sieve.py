"""The sieve beside the cascade, on real templates among fresh distractors.

`speed` times a whole `gpuiris dedup --method sieve`, tuning and indexing included. The cascade is
timed on the pairs of the gallery's last records, with its index built, unless `--whole-cascade`.
A million `lg` records need 4 GB in `--scratch`. `recall` counts the matches that are missed with
the sizes that a million gets. `speed` keeps the recorded results of other galleries, and `chart`
draws them.
"""

import argparse
import csv
import json
import shutil
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.galleries import write_gallery
from bench.harness import RESULTS, Record, Timing, command, flags
from bench.recall import SPOILERS, THRESHOLDS, kept, masked, sector
from gpuiris.core.templates import Templates
from gpuiris.methods.base import Workload
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.methods.planted import plant
from gpuiris.search.indexing import build_indexes
from gpuiris.search.runners import LocalRunner, find_hits, find_pairs
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ranges_of_records

MILLION = 1_000_000
# The cascade is tested on `open-iris` at a threshold that is too loose for a million records.
SIEVE_THRESHOLDS = THRESHOLDS | {"open-iris": 0.3887}
SLICE_PAIRS = 4e9
PLANTED = 8000  # attempts at a mate
HEAVY = {"three quarters masked": masked(lambda masks, random: sector(masks, 0.25, random))}
SIZES = ("rounds", "probe_versions", "row_versions", "size", "copies")


def _read(path: Path) -> tuple[Templates, float]:
    """A file's templates, and its encoder's threshold."""
    with np.load(path) as real:
        templates = Templates.pack(real["codes"], real["masks"])
    return templates, SIEVE_THRESHOLDS[path.stem.removeprefix("iitd-")]


def _dedup(gallery: Path, method: str, threshold: float) -> Timing:
    options = flags(method=method, threshold=threshold, eyes="either")
    return command("dedup", gallery, "-o", gallery.with_name(method), *options)


def _cascade_seconds(setup: Setup) -> float:
    """Processor time for all the pairs, at the rate of the last records' pairs."""
    batches, runner = ranges_of_records(setup.gallery), LocalRunner("")
    build_indexes(setup.gallery, setup.method, setup.backend)
    find_hits(setup, setup.gallery.sample(8))  # compiles, and checks the index
    pairs = np.cumsum([batch.pairs(setup.gallery) for batch in batches[::-1]])
    count, started = min(len(batches), int((pairs < SLICE_PAIRS).sum()) + 1), time.process_time()
    for _ in runner.run(setup, batches[-count:], lambda pairs: None):
        pass
    return float((time.process_time() - started) * pairs[-1] / pairs[count - 1])


def speed(record: Record, path: Path, count: int, folder: Path, arguments: Any) -> None:
    (real, threshold), gallery = _read(path), folder / "gallery"
    write_gallery(gallery, real, count, arguments.seed)
    timing = _dedup(gallery, "sieve", threshold)
    summary = json.loads((folder / "sieve" / "summary.json").read_text())
    measured = None
    if arguments.whole_cascade:  # it must calibrate, tune and index for itself, as the sieve did
        for kept_by_the_sieve in ("index", "state"):
            shutil.rmtree(gallery / kept_by_the_sieve)
        measured = _dedup(gallery, "cascade", threshold).cpu_seconds
    setup = Setup.make(gpuiris.Gallery(gallery), gpuiris.Settings("cascade", threshold=threshold))
    calculated = _cascade_seconds(setup)
    # The real templates come first, and a record's id is its number.
    goal, everyone = setup.goal, slice(0, len(real))
    hits = setup.backend.scan(real, real, everyone, goal.scoring, goal.min_keys(len(real)))
    hits = hits[hits.probe < hits.gallery]
    truth = set(zip(hits.probe.tolist(), hits.gallery.tolist(), strict=True))
    with (folder / "sieve" / "pairs.csv").open(newline="") as stream:
        found = {(int(pair["id_a"]), int(pair["id_b"])) for pair in csv.DictReader(stream)}
    record.add(
        set=path.stem,
        records=count,
        threshold=threshold,
        cpu_seconds=timing.cpu_seconds,
        wall_seconds=timing.seconds,
        private_gb=timing.private_gb,
        cascade_measured_seconds=measured,
        cascade_calculated_seconds=calculated,
        over_cascade=(measured or calculated) / timing.cpu_seconds,
        real_matches=len(truth),
        missed=len(truth - found),
        false_pairs=len(found - truth),
        overfull_probes=summary["workload"].get("overfull_probes", 0),
        canaries=summary["canaries"],
        estimated_miss_rate=summary["estimated_misses"]["rate"],
        sizes=[summary["method_settings"][name] for name in SIZES],
    )


def recall(record: Record, paths: list[Path], folder: Path, seed: int) -> None:
    hard = gpuiris.synth(count=4000, captures=2, hard=True, duplicates=0, seed=seed)
    sets = {path.stem: _read(path) for path in paths}
    sets["hard"] = Templates(hard["codes"], hard["masks"], int(hard["columns"])), THRESHOLDS["lg"]
    for name, (sources, threshold) in sets.items():
        write_gallery(folder / name, sources, len(sources))
        settings = gpuiris.Settings("sieve", threshold=threshold, options={"records": MILLION})
        setup = Setup.make(gpuiris.Gallery(folder / name), settings)
        exact = replace(setup, method=Exhaustive())
        counts = {"dedup": (len(find_pairs(setup)), len(find_pairs(exact)))}
        for kind, spoil in (SPOILERS | HEAVY).items() if name != "hard" else ():
            spoiled = Templates.pack(*spoil(*sources.unpack(), np.random.default_rng(seed)))
            counts[kind] = kept(setup, spoiled)
        originals = np.resize(np.arange(len(sources)), PLANTED)
        mates, planted = plant(sources[originals], setup.backend, setup.goal, seed)
        hits = find_hits(setup, mates[planted.gallery])
        met = hits.gallery == originals[planted.probe[hits.probe]]
        counts["planted"] = int(met.sum()), len(planted)
        sifted = setup.for_search(Workload(MILLION, MILLION, enrolled=True)).method.sifts
        for kind, (found, matches) in counts.items():
            facts = {"set": name, "threshold": threshold, "sifted": sifted, "kind": kind}
            record.add(**facts, matches=matches, missed=matches - found)


def chart(rows: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    rows = sorted((row for row in rows if row["set"] == "iitd-lg"), key=lambda row: row["records"])
    for label, key, style in (
        ("cascade, calculated from its rate", "cascade_calculated_seconds", "C0:"),
        ("cascade", "cascade_measured_seconds", "C0o-"),
        ("sieve", "cpu_seconds", "C1o-"),
    ):
        points = [(row["records"], row[key]) for row in rows if row[key]]
        axes.loglog(*zip(*points, strict=True), style, label=label)
    axes.set(xlabel="Records (lg)", ylabel="Processor seconds for a de-duplication")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(RESULTS.parents[1] / "docs" / "sieve-time.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "recall", "chart"])
    parser.add_argument("--real", type=Path, nargs="*", default=[], help="the IITD .npz files")
    parser.add_argument("--records", type=int, nargs="*", default=[MILLION])
    parser.add_argument("--whole-cascade", action="store_true")
    parser.add_argument("--seed", type=int, default=2500, help="of the distractors")
    parser.add_argument("--scratch", type=Path, help="by default, the system's temporary folder")
    parser.add_argument("--output", type=Path, help="by default, in bench/results")
    arguments = parser.parse_args()
    name = "sieve-recall.json" if arguments.part == "recall" else "sieve.json"
    output = arguments.output or RESULTS / name
    rows = json.loads(output.read_text())["rows"] if output.exists() else []
    if arguments.part == "chart":
        chart(rows)
    elif arguments.part == "recall":
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            recall(Record(output), arguments.real, Path(folder), arguments.seed)
    else:
        galleries = list(product(arguments.real, arguments.records))
        renewed = {(path.stem, count) for path, count in galleries}
        record = Record(output, [r for r in rows if (r["set"], r["records"]) not in renewed])
        for path, count in galleries:
            with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
                speed(record, path, count, Path(folder), arguments)


if __name__ == "__main__":
    main()

"""Times a night's `admit`, and the verbs that read the register, with many applications held.

The people are distractors with two eyes each. The held applications are entered directly, each with
matches of both eyes to an enrolled person, since admitting so many would take far longer.
"""

import argparse
import logging
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record, cpu_seconds
from gpuiris.core.records import Labels, Records
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Templates
from gpuiris.gallery.register_tables import Matches
from gpuiris.gallery.writer import writing
from gpuiris.signals.distractors import splice


def people(real: Templates, count: int, seed: int) -> Records:
    numbers, prefix = np.arange(2 * count), f"{seed}-".encode()
    ids, subjects = (np.strings.add(prefix, each.astype("S")) for each in (numbers, numbers // 2))
    eyes = (1 + numbers % 2).astype(np.uint8)
    return Records(splice(real, 2 * count, seed), Labels(ids, subjects, eyes))


def arrays_of(records: Records) -> dict[str, Any]:
    templates, labels = records.templates, records.labels
    bits = {"codes": templates.codes, "masks": templates.masks, "columns": templates.columns}
    eyes = np.where(labels.eyes == 1, "L", "R")
    return bits | {"ids": labels.ids, "subjects": labels.subjects, "eyes": eyes}


def hold(gallery: Path, records: Records) -> None:
    with writing(gallery) as writer:
        register, rows = writer.register, np.arange(len(records))
        added = register.add(records, rows // 2, records.labels.subjects[::2], int(time.time()))
        bits = np.full(len(rows), register.gallery.geometry.bits)
        hits = Hits.of(register.captures_of(added), rows % writer.end, bits // 5, bits, 0 * bits)
        register.matches = Matches.join([register.matches, Matches.of(hits, 0 * bits)])
        writer.commit("admit")


def measure(record: Record, real: Templates, folder: Path, sizes: argparse.Namespace) -> None:
    gallery, nights = folder / "gallery", iter(range(10, 100))

    def night() -> float:
        """Mostly new people, and one in twenty who is enrolled already."""
        fresh = people(real, sizes.applicants, next(nights))
        again = gpuiris.Gallery(gallery).sample(len(fresh) // 20, next(nights))
        templates = Templates.join([again, fresh.templates[len(again) :]])
        batch, output = arrays_of(Records(templates, fresh.labels)), folder / f"n{next(nights)}"
        return cpu_seconds(lambda: gpuiris.admit(gallery, batch, output=output, method="cascade"))

    gpuiris.enroll(gallery, arrays_of(people(real, sizes.enrolled, 1)), allow_mismatch=True)
    for held in (0, sizes.held):
        if held:
            hold(gallery, people(real, held, 2))
        night()  # calibrates, and builds the indexes
        shutil.rmtree(folder / "cases", ignore_errors=True)
        record.add(
            enrolled=sizes.enrolled,
            held=held,
            applicants=sizes.applicants,
            admit=float(np.median([night() for _ in range(3)])),
            decide=cpu_seconds(lambda: gpuiris.decide(gallery)),
            show=cpu_seconds(lambda: gpuiris.show(gallery, "1-7")),
            cases=cpu_seconds(lambda: gpuiris.cases(gallery, folder / "cases")),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=Path, required=True, help="a .npz file to splice")
    parser.add_argument("--enrolled", type=int, default=100_000, help="people")
    parser.add_argument("--held", type=int, default=100_000, help="applications")
    parser.add_argument("--applicants", type=int, default=200, help="each night")
    parser.add_argument("--output", type=Path, default=RESULTS / "register.json")
    arguments = parser.parse_args()
    logging.getLogger("gpuiris").setLevel(logging.ERROR)
    arrays = np.load(arguments.real)
    with tempfile.TemporaryDirectory() as folder:
        real = Templates.pack(arrays["codes"], arrays["masks"])
        measure(Record(arguments.output), real, Path(folder), arguments)


if __name__ == "__main__":
    main()

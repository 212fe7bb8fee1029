"""Counts the wrong input that the checks on captures refuse, and the right input that they do.

Half of a file's people are enrolled, and the batches come from the others.
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record
from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array
from gpuiris.formats.intake import InputOptions, Intake

SEED = 4071  # the checks were not tuned on it
GALLERIES, DRAWS = 5, 4  # for each file, and of each kind of batch for each gallery
BATCH_SIZES = (8, 16, 32, 64)
FLIPPED_SHARES = (0, 0.1, 0.2, 0.3, 0.5)
REPLACEMENTS = 100

Arrays = dict[str, Array]
Batch = tuple[str, Array, Array]  # its kind, codes and masks


def _right(codes: Array, masks: Array, random: np.random.Generator) -> Iterator[Batch]:
    columns = codes.shape[2]
    tilt = random.integers(-columns // 16, columns // 16)
    turns = np.linspace(-8, 8, len(codes)).round().astype(int)
    frames = [np.stack([np.roll(bits[0], turn, -1) for turn in turns]) for bits in (codes, masks)]
    # Eyelids that leave about half of the circle open, in every ring.
    height = np.sin(2 * np.pi * np.arange(columns) / columns)
    upper, lower = random.uniform(0.45, 0.85, (2, len(masks), 1, 1))
    small = masks & (height < upper) & (height > -lower)
    yield "as it is", codes, masks
    yield "tilted", np.roll(codes, tilt, -1), np.roll(masks, tilt, -1)
    yield "unmasked", codes, np.ones_like(masks)
    yield "small masks", codes, small
    yield "frames of one eye", frames[0] ^ (random.random(codes.shape) < 0.05), frames[1]


def _wrong(codes: Array, masks: Array, random: np.random.Generator) -> Iterator[Batch]:
    columns = codes.shape[2]
    angle = random.integers(columns // 10, 4 * columns // 10) * random.choice([-1, 1])
    yield "inverted codes", ~codes, masks
    yield "inverted masks", codes, ~masks
    yield "another angle", np.roll(codes, angle, -1), np.roll(masks, angle, -1)
    yield "half a turn", np.roll(codes, columns // 2, -1), np.roll(masks, columns // 2, -1)


def _is_refused(gallery: gpuiris.Gallery | None, codes: Array, masks: Array) -> bool:
    intake = Intake([{"codes": codes, "masks": masks}], gallery, InputOptions(skip_bad=True))
    try:
        list(intake.read(0))
    except InputError:
        return True
    return bool(intake.misfits)


def _layouts(record: Record, name: str, arrays: Arrays, random: np.random.Generator) -> None:
    codes, masks = arrays["codes"], arrays["masks"]
    person = np.unique(arrays["subjects"], return_inverse=True)[1]
    refusals: dict[tuple[str, int], list[bool]] = defaultdict(list)
    for _ in range(GALLERIES):
        enrolled = (random.random(person.max() + 1) < 0.5)[person]
        with tempfile.TemporaryDirectory() as folder:
            gpuiris.enroll(folder, {"codes": codes[enrolled], "masks": masks[enrolled]})
            gallery = gpuiris.Gallery(folder)
            for size in BATCH_SIZES * DRAWS:
                rows = random.choice(np.flatnonzero(~enrolled), size, replace=False)
                for kind, *bits in _right(codes[rows], masks[rows], random):
                    refusals[f"right: {kind}", size].append(_is_refused(gallery, *bits))
                    refusals[f"right, as a new gallery: {kind}", size].append(
                        _is_refused(None, *bits)
                    )
                for kind, *bits in _wrong(codes[rows], masks[rows], random):
                    refusals[kind, size].append(_is_refused(gallery, *bits))
    for (kind, size), refused in sorted(refusals.items()):
        record.add(file=name, kind=kind, size=size, tried=len(refused), refused=sum(refused))


def _noise(record: Record, name: str, arrays: Arrays, random: np.random.Generator) -> None:
    """Each eye's first capture is enrolled, and the others are searched with bits flipped."""
    codes, masks = arrays["codes"], arrays["masks"]
    first = np.unique(np.strings.add(arrays["subjects"], arrays["eyes"]), return_index=True)[1]
    later = np.setdiff1d(np.arange(len(codes)), first)
    with tempfile.TemporaryDirectory() as folder:
        gpuiris.enroll(folder, {"codes": codes[first], "masks": masks[first]})
        for share in FLIPPED_SHARES:
            flips = random.random(codes[later].shape, np.float32) < share
            probes = {"codes": codes[later] ^ flips, "masks": masks[later]}
            status = gpuiris.identify(folder, probes, allow_mismatch=True).status
            record.add(
                file=name,
                kind="noise",
                flipped=share,
                tried=len(later),
                too_noisy=sum(reason.startswith("too noisy") for reason in status.reason.tolist()),
                cleared=int((status.status == "no_match").sum()),
            )


def _replacements(record: Record, name: str, arrays: Arrays, random: np.random.Generator) -> None:
    """An eye's only capture is replaced by its next one, or by a stranger's."""
    eye = np.strings.add(arrays["subjects"], arrays["eyes"])
    rows = random.choice(np.flatnonzero(eye[1:] == eye[:-1]), REPLACEMENTS, replace=False)

    def captures(chosen: Array, ids: Array) -> Arrays:
        return {"codes": arrays["codes"][chosen], "masks": arrays["masks"][chosen], "ids": ids}

    for kind, others in (("own eye", rows + 1), ("stranger", (rows + len(eye) // 2) % len(eye))):
        refused = 0
        with tempfile.TemporaryDirectory() as folder:
            gpuiris.enroll(folder, captures(rows, rows))
            for row, other in zip(rows[:, None], others[:, None], strict=True):
                try:
                    gpuiris.enroll(folder, captures(other, row), replace=True, allow_mismatch=True)
                except InputError:
                    refused += 1
        record.add(file=name, kind=f"replaced by: {kind}", tried=len(rows), refused=refused)


def _files(real: list[Path]) -> Iterator[tuple[str, Arrays]]:
    for path in real:
        yield path.stem, dict(np.load(path))
    for name, hard in (("synth", False), ("synth --hard", True)):
        arrays = gpuiris.synth(count=2224, captures=2, duplicates=0, hard=hard, seed=SEED)
        bits = {key: np.unpackbits(arrays[key], axis=-1).view(bool) for key in ("codes", "masks")}
        yield name, arrays | bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=Path, nargs="*", default=[], help="labelled .npz files")
    parser.add_argument("--output", type=Path, default=RESULTS / "captures.json")
    arguments = parser.parse_args()
    logging.getLogger("gpuiris").setLevel(logging.ERROR)
    record = Record(arguments.output)
    for name, arrays in _files(arguments.real):
        for measure in (_layouts, _noise, _replacements):
            measure(record, name, arrays, np.random.default_rng(SEED))


if __name__ == "__main__":
    main()

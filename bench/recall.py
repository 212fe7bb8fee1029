"""What the cascade keeps of exhaustive search's matches when the probes are spoiled.

Each real file is enrolled whole, and its templates are spoiled in one way at a time and searched
for. Many of their matches then lie near the threshold, unlike those of the clean templates.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import gpuiris
from bench.harness import real_data
from gpuiris.core.templates import Array, Templates
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.search.runners import find_hits
from gpuiris.search.setup import Setup

Random = np.random.Generator
Spoiler = Callable[[Array, Array, Random], tuple[Array, Array]]

THRESHOLDS = {"lg": 0.3547, "qsw": 0.36, "open-iris": 0.401}


def _moved(bits: Array, shifts: Array) -> Array:
    """Each column moved by its own shift. `shifts` broadcasts against (N, 1, columns)."""
    sources = (np.arange(bits.shape[2]) - shifts) % bits.shape[2]
    return np.take_along_axis(bits, sources, axis=2)


def sector(masks: Array, share: float, random: Random) -> Array:
    count, _, columns = masks.shape
    starts = random.integers(columns, size=(count, 1, 1))
    inside: Array = (np.arange(columns) - starts) % columns < share * columns
    return inside


def rotated(least: int, most: int) -> Spoiler:
    def spoil(codes: Array, masks: Array, random: Random) -> tuple[Array, Array]:
        size = (len(codes), 1, 1)
        shifts = random.integers(least, most + 1, size) * random.choice([-1, 1], size)
        return _moved(codes, shifts), _moved(masks, shifts)

    return spoil


def warped(codes: Array, masks: Array, random: Random) -> tuple[Array, Array]:
    """As from a pupil's centre that is misplaced: the rotation varies round the eye."""
    columns, size = codes.shape[2], (len(codes), 1, 1)
    angles = 2 * np.pi * (np.arange(columns) / columns + random.random(size))
    shifts = np.rint(random.uniform(0, columns / 50, size) * np.sin(angles)).astype(int)
    return _moved(codes, shifts), _moved(masks, shifts)


def reflections(codes: Array, masks: Array, random: Random) -> tuple[Array, Array]:
    """Three sectors are all ones, and not masked."""
    for _ in range(3):
        codes = codes | sector(masks, 0.2, random)
    return codes, masks


def noisy(codes: Array, masks: Array, random: Random) -> tuple[Array, Array]:
    """As from a worse sensor than the gallery's."""
    rates = random.uniform(0.1, 0.3, (len(codes), 1, 1))
    return codes ^ (random.random(codes.shape, np.float32) < rates), masks


def masked(pattern: Callable[[Array, Random], Array]) -> Spoiler:
    return lambda codes, masks, random: (codes, masks & pattern(masks, random))


SPOILERS: dict[str, Spoiler] = {
    "clean": lambda codes, masks, random: (codes, masks),
    "rotated to the limit": rotated(13, 16),
    "rotated past the limit": rotated(17, 22),
    "warped": warped,
    "reflections": reflections,
    "noisy sensor": noisy,
    "half masked": masked(lambda masks, random: sector(masks, 0.55, random)),
    "alternate columns masked": masked(lambda masks, _: np.arange(masks.shape[2]) % 2 == 1),
    "speckled masks": masked(lambda masks, random: random.random(masks.shape, np.float32) < 0.6),
}


def kept(setup: Setup, probes: Templates) -> tuple[int, int]:
    """How many matches the method finds, and how many there are."""
    exact = replace(setup, method=Exhaustive())
    return len(find_hits(setup, probes)), len(find_hits(exact, probes))


def main() -> None:
    record, paths = real_data(__doc__, "recall.json")
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            gpuiris.enroll(Path(folder, "g"), path)
            gallery, threshold = (
                gpuiris.Gallery(Path(folder, "g")),
                THRESHOLDS.get(path.stem.removeprefix("iitd-")),
            )
            setup = Setup.make(gallery, gpuiris.Settings(method="cascade", threshold=threshold))
            codes, masks = gallery.templates(np.arange(gallery.end)).unpack()
            for kind, spoil in SPOILERS.items():
                found, matches = kept(
                    setup, Templates.pack(*spoil(codes, masks, np.random.default_rng(0)))
                )
                record.add(set=path.stem, kind=kind, matches=matches, missed=matches - found)


if __name__ == "__main__":
    main()

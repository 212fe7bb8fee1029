"""Counts false accusations among labelled real templates, some of which are given an artefact.

A person whom the clean file holds under two subjects is taken to be one person.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record
from gpuiris.core.templates import Array

# The share of the templates that get each kind of artefact.
SHARES = {
    "eyelid": 0.04,
    "spot": 0.1,
    "stripes": 0.04,
    "lens": 0.04,
    "wide lens": 0.04,
    "blur": 0.04,
    "no mask": 0.1,
}
SEEDS = (21, 22, 23)  # the tests of doubt were not tuned on these


def spoiled(arrays: dict[str, Any], kind: str, rows: Array) -> dict[str, Any]:
    """A copy of unpacked templates in which these rows share an artefact that no mask shows."""
    from scipy.ndimage import gaussian_filter1d

    codes, masks = arrays["codes"].copy(), arrays["masks"].copy()
    _, height, width = codes.shape
    if kind in ("eyelid", "spot"):
        flat = slice(width // 10, int(width * (0.39 if kind == "eyelid" else 0.28)))
        codes[rows, :, flat], masks[rows, :, flat] = False, True
    if kind in ("lens", "wide lens"):
        printed = slice(height // 2 if kind == "lens" else 3 * height // 10, None)
        codes[rows, printed] = np.roll(arrays["codes"][0, printed], width // 3, axis=-1)
    if kind == "stripes":
        codes[rows] = np.arange(width) // 16 % 2
    if kind == "blur":
        smooth = gaussian_filter1d(codes[rows] - 0.5, 12, axis=2, mode="wrap")
        codes[rows] = gaussian_filter1d(smooth, 2, axis=1) > 0
    if kind == "no mask":
        masks[rows] = True
    return arrays | {"codes": codes, "masks": masks}


def _deduplicated(arrays: dict[str, Any]) -> tuple[set[Any], set[Any], Array]:
    """The pairs of subjects that are accused, those that are doubtful, and each pair's doubt."""
    with tempfile.TemporaryDirectory() as folder:
        gpuiris.enroll(folder, arrays, skip_bad=True, allow_mismatch=True)
        result = gpuiris.dedup(folder)
        accused, doubtful = (
            set(zip(table.subject_a, table.subject_b, strict=True))
            for table in (result.duplicates, result.doubtful)
        )
        return accused, doubtful, result.pairs.doubt


def measure(record: Record, path: Path) -> None:
    arrays = dict(np.load(path))
    true_duplicates, _, _ = _deduplicated(arrays)
    # Without labels, the captures of one eye are tested like any other pair.
    _, _, doubts = _deduplicated({name: arrays[name] for name in ("codes", "masks")})
    record.add(
        file=path.stem,
        kind="clean",
        duplicates=len(true_duplicates),
        pairs=len(doubts),
        doubted=int((doubts != "").sum()),
    )
    count = len(arrays["codes"])
    for kind, share in SHARES.items():
        for seed in SEEDS:
            rows = np.random.default_rng(seed).choice(count, int(share * count), replace=False)
            accused, doubtful, _ = _deduplicated(spoiled(arrays, kind, rows))
            record.add(
                file=path.stem,
                kind=kind,
                seed=seed,
                falsely_accused=len(accused - true_duplicates),
                doubtful=len(doubtful),
                duplicates=len(accused & true_duplicates),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=Path, nargs="+", required=True, help="labelled .npz files")
    parser.add_argument("--output", type=Path, default=RESULTS / "doubts.json")
    arguments = parser.parse_args()
    logging.getLogger("gpuiris").setLevel(logging.ERROR)
    record = Record(arguments.output)
    for path in arguments.real:
        measure(record, path)


if __name__ == "__main__":
    main()

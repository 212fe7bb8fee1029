"""The verb `synth`: labelled synthetic templates."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.core.files import PathLike
from gpuiris.core.templates import Array, Geometry
from gpuiris.formats.containers import write_npz
from gpuiris.formats.outputs import claim_archive
from gpuiris.signals.synthetic import CLEAN, HARD, CaptureMaker, make_labels

MAX_TEMPLATES = 100_000_000


@verb
def synth(
    output: PathLike | None = None,
    *,
    count: int = 1000,
    captures: int = 1,
    duplicates: float = 0.01,
    hard: bool = False,
    noise: float = 1.0,
    rows: int = 20,
    columns: int = 512,
    rotation: int = 8,
    seed: int = 0,
    visit: int = 0,
    overwrite: bool = False,
) -> dict[str, Array]:
    """Make `count` templates: `captures` of each of a subject's two eyes, in our input format.

    A share `duplicates` of the subjects are an earlier one again; the extra array `people` holds
    the truth. Captures are rotated by up to `rotation` columns either way. Another `visit` gives
    new captures of the same people. With `output`, the bits are streamed to that `.npz` file and
    only the other arrays are returned.
    """
    require_number("count", count, 1, MAX_TEMPLATES, whole=True)
    require_number("captures", captures, 1, 10_000, whole=True)
    require_number("noise", noise, 0, 10)
    require_number("duplicates", duplicates, 0, 0.5)
    for name, value in (("rotation", rotation), ("seed", seed), ("visit", visit)):
        require_number(name, value, 0, 1 << 31, whole=True)
    geometry = Geometry(rows, columns)
    if output is not None:
        claim_archive(Path(output), overwrite)
    arrays, eyes = make_labels(count, captures, duplicates, seed, visit)
    arrays["columns"] = np.array(columns)
    conditions = HARD if hard else CLEAN
    conditions = replace(conditions, noise=noise * conditions.noise)
    maker = CaptureMaker(geometry, conditions, eyes, rotation, seed, visit)
    bits = {name: maker.chunks(name) for name in ("codes", "masks")}
    if output is None:
        return arrays | {name: np.concatenate(list(chunks)) for name, chunks in bits.items()}
    write_npz(Path(output), count, bits | arrays)
    return arrays

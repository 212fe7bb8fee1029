"""The verb `encode`: templates from images of normalised irises."""

from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_choice
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import track
from gpuiris.core.records import first_repeat, quoted
from gpuiris.core.templates import Array, chunks
from gpuiris.core.threads import parallel
from gpuiris.formats.containers import write_npz
from gpuiris.formats.outputs import claim_archive
from gpuiris.formats.paths import ID_SOURCES, id_source
from gpuiris.formats.strips import find_strips, read_strip
from gpuiris.formats.values import read_labels
from gpuiris.signals.encoders import BANDS, COLUMNS, ENCODERS, encode_strip, encoder_name


@verb
def encode(
    *inputs: PathLike,
    output: PathLike | None = None,
    encoder: str = "lg",
    id_from: str = "stem",
    overwrite: bool = False,
) -> dict[str, Array]:
    """Encode image files or folders of them, and return the arrays of our input format.

    A strip `NAME.png` may have a mask `NAME_mask.png`, white where valid.
    """
    require_choice("encoder", encoder, ENCODERS)
    require_choice("id_from", id_from, ID_SOURCES)
    if output is not None:
        claim_archive(Path(output), overwrite)
    strips = find_strips(inputs)
    id_from = id_source(strips, id_from)
    ids = np.array([strip.id(id_from) for strip in strips])
    if repeat := first_repeat(np.sort(read_labels("ids", ids))):
        raise InputError(f"Several strips are named {quoted(repeat)}. Pass --id-from path.")
    bits = np.empty((len(strips), 2, 2 * BANDS, COLUMNS // 8), np.uint8)
    with track("Encoding", len(strips), "strips") as advance:
        for chunk in chunks(len(strips), 64):
            bits[chunk] = parallel(
                lambda strip: encode_strip(*read_strip(strip), encoder), strips[chunk]
            )
            advance(chunk.stop - chunk.start)
    arrays = {"codes": bits[:, 0], "masks": bits[:, 1], "ids": ids}
    arrays |= {"columns": np.array(COLUMNS), "encoder": np.array(encoder_name(encoder))}
    if output is not None:
        write_npz(Path(output), len(ids), arrays)
    return arrays

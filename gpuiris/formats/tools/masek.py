"""Masek's MATLAB code: `template` and `mask`, in which real and imaginary bits alternate along a
row, and a set mask bit means noise."""

from collections.abc import Iterator
from pathlib import Path

from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array
from gpuiris.formats.matlab import read_bit_matrices
from gpuiris.formats.tools.base import Format, ToolTemplate

VARIABLES = ("template", "mask")
CACHE_ENDING = "-houghpara.mat"  # the circles that it found in an image
MAX_WIDTH = 2048  # Masek uses 480; a far wider matrix is a list of flattened templates


def _separate_parts(name: str, bits: Array) -> Array:
    """Each row becomes a row of real bits and a row of imaginary ones."""
    if bits.ndim != 2 or bits.shape[1] % 2 or bits.shape[1] > MAX_WIDTH:
        raise InputError(
            f"'{name}' is {bits.shape}, not one of Masek's templates, such as (20, 480). Save "
            "each template to a file of its own, as createiristemplate returns it."
        )
    return bits.reshape(len(bits), -1, 2).transpose(0, 2, 1).reshape(2 * len(bits), -1)


def _read(path: Path, _: Path | None) -> Iterator[ToolTemplate]:
    code, noise = map(_separate_parts, VARIABLES, read_bit_matrices(path, VARIABLES))
    yield ToolTemplate(code, ~noise, "masek")


FORMAT = Format((".mat",), (), _read)

"""Masek's MATLAB code: `template` and `mask`, in which real and imaginary bits alternate along a
row, and a set mask bit means noise."""

import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.templates import MAX_BITS, Array
from gpuiris.formats.tools.base import Format, Template, small_file
from gpuiris.formats.values import BitReader

NAMES = ("template", "mask")


def _bits(name: str, stored: Array) -> Array:
    if stored.ndim != 2 or stored.shape[1] % 2 or stored.dtype.kind not in "biuf":
        raise InputError(f"'{name}' must be a matrix of bits with an even number of columns.")
    parted = stored.reshape(len(stored), -1, 2).transpose(0, 2, 1).reshape(1, 2 * len(stored), -1)
    return np.asarray(BitReader(name, None).bits(parted, 0)[0])


def _read(path: Path, _: Path | None) -> Iterator[Template]:
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import MatReadError

    content = small_file(path)
    try:
        headers = [
            (name, shape, kind)
            for name, shape, kind in whosmat(io.BytesIO(content))
            if name in NAMES
        ]
        if sorted(name for name, _, _ in headers) != sorted(NAMES):
            raise InputError("it needs the variables 'template' and 'mask'.")
        for name, shape, kind in headers:
            if math.prod(shape) > MAX_BITS or kind in (
                "cell",
                "struct",
                "object",
                "sparse",
                "char",
            ):
                raise InputError(f"'{name}' must be a full matrix of at most {MAX_BITS:,} bits.")
        stored = loadmat(io.BytesIO(content), variable_names=NAMES)
    except (MatReadError, NotImplementedError, IndexError, UnboundLocalError) as error:
        raise InputError(f"it cannot be read ({error}). Save it again with MATLAB's -v7.") from None
    code, noise = (_bits(name, stored[name]) for name in NAMES)
    yield Template(code, ~noise, "masek")


FORMAT = Format("masek", (".mat",), (), _read)

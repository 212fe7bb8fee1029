"""USIT: 1280 x 1 grey images, whose bytes are 20 x 512 bits with the most significant first."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpuiris.core.templates import Array
from gpuiris.formats.tools.base import Format, Template, grey_image


def _bits(path: Path) -> Array:
    return np.unpackbits(grey_image(path, (1, 1280))).reshape(20, 512).view(bool)


def _read(path: Path, mask: Path | None) -> Iterator[Template]:
    yield Template(_bits(path), _bits(mask) if mask else None)  # the files do not name the encoder


FORMAT = Format("usit", ("_code.png",), ("_mask.png",), _read)

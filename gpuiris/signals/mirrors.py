"""The code that an eye gives when it is presented through a mirror.

A strip starts at the horizontal, so that the eyelids lie a quarter and three quarters of the way
along it. A mirror swaps left and right and leaves the eyelids where they are: column c of W becomes
column (W/2 - 1 - c) mod W. An even filter then gives the same bit, and an odd filter, such as the
imaginary part of a Gabor filter, gives the opposite bit.
"""

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.formats.texture import signs
from gpuiris.signals.encoders import encoder_name as gpuiris_encoder

SYNTHETIC = "gpuiris-synth"
RECOGNITION_SAMPLE = 32
MIN_QUADRATURE = 0.53  # `synth` and USIT's lg measure 0.69, and USIT's qsw 0.39


def _quadrature(templates: Templates) -> float:
    """The correlation of each odd row with the Hilbert transform of the row before it."""
    bits = signs(*templates.unpack()).astype(float)
    even, odd = bits[:, :-1:2], bits[:, 1::2]
    spectrum = np.fft.rfft(even)
    spectrum[..., 0] = 0
    transformed = np.fft.irfft(-1j * spectrum, templates.columns) * (odd != 0)
    norm = np.sqrt((transformed**2).sum() * (odd**2).sum())
    return float((transformed * odd).sum() / norm) if norm else 0.0


def recognise(templates: Templates) -> str | None:
    """`SYNTHETIC` if templates that name no encoder are laid out as `synth`'s, and else None.

    `synth` names no encoder. Its rows are the real and the imaginary part of one filter in turn,
    which shows in the bits. USIT's `lg` has the same layout, and so the same mirror.
    """
    usable = np.flatnonzero(templates.valid_bits)
    if not len(usable) or templates.geometry.rows < 2:
        return None
    sample = templates[usable[:: -(-len(usable) // RECOGNITION_SAMPLE)]]
    return SYNTHETIC if _quadrature(sample) > MIN_QUADRATURE else None


def _odd_filter_rows(encoder_name: str | None, rows: int) -> Array | None:
    """Which rows a mirror inverts, or None if that is not known."""
    row = np.arange(rows)
    family = (encoder_name or "").partition(" ")[0]  # open-iris's name may carry a version
    if family in ("open-iris", "iris-mpc") and rows == 64:
        return np.asarray(row // 16 % 2 == 1)
    if family in (gpuiris_encoder("lg"), SYNTHETIC):
        return np.asarray(row % 2 == 1)
    if family == gpuiris_encoder("qsw"):
        return np.zeros(rows, bool)  # both scales are second derivatives, which are even
    return None


def mirrored(templates: Templates, encoder_name: str | None) -> Templates | None:
    """The templates of the same eyes in a mirror, or None if the encoder's mirror is not known.

    Rows stay where they are, and column c of W moves to (W/2 - 1 - c) mod W, in codes and masks.
    The imaginary rows are inverted: 16 to 31 and 48 to 63 of open-iris and iris-mpc, the odd rows
    of `encode`'s lg and of `synth`, and none of `encode`'s qsw. An eye rotated by s columns comes
    out rotated by -s, so the usual range of shifts finds it. A strip that is merely reversed is
    this mirror image upside down: W/2 columns further round. Mirroring twice changes nothing.

    With no name, the encoder is `recognise`d from these templates. To get one answer for all the
    batches of a run, pass `encoder_name or recognise(a sample of the gallery)`.
    """
    inverted = _odd_filter_rows(encoder_name or recognise(templates), templates.geometry.rows)
    if inverted is None:
        return None
    width = templates.columns
    source_columns = (width // 2 - 1 - np.arange(width)) % width
    parts = [templates[:0]]
    for chunk in chunks(len(templates), templates.geometry.chunk_rows):
        codes, masks = (bits.take(source_columns, axis=-1) for bits in templates[chunk].unpack())
        parts.append(Templates.pack(codes ^ inverted[:, None], masks))
    return Templates.join(parts)

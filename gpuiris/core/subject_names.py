"""One spelling for each subject's name, whatever programs it has passed through.

A name that a float has rounded would fuse many people. One that has gained spaces or a decimal
point would split one person, so that erasing them leaves records behind.
"""

import re
import unicodedata

import numpy as np

from gpuiris.core.missing import is_missing
from gpuiris.core.templates import Array

EXACT_FLOATS = 1 << 53  # from here on, a float cannot tell neighbouring whole numbers apart

_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)[.,](0|00|0{4,})")  # 1.000 may be a thousand
_SCIENTIFIC = re.compile(r"-?[0-9]([.,][0-9]+[eE]\+?|[eE]\+)[0-9]{1,3}")
# They show as a space, or not at all.
_INVISIBLE = str.maketrans("\N{NO-BREAK SPACE}", " ", "\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}")


def plain_name(name: str) -> str:
    """The name as it is stored, which is empty for a missing value.

    Raises ValueError for a number that has lost digits.
    """
    if not name.isascii():
        name = unicodedata.normalize("NFC", name.translate(_INVISIBLE))
    name = name.strip()
    if is_missing(name):
        return ""
    if name.isalnum():
        return name
    whole = _WHOLE_FLOAT.fullmatch(name)
    digits = whole and whole[1]
    if _SCIENTIFIC.fullmatch(name) or (digits and abs(int(digits)) >= EXACT_FLOATS):
        raise ValueError(
            f"a spreadsheet or a float rounded the subject to {name}, so that different people "
            "may share it. Keep that column as text"
        )
    return digits or name


def loose_spellings(names: Array) -> Array:
    """Byte strings that are equal for names which may be one: 7, 007 and 7.0, or Ana and ANA."""
    if not len(names):
        return names
    stripped = np.strings.strip(names)
    # numpy.strings.lower is many times slower than this.
    letters = np.ascontiguousarray(stripped).view(np.uint8)
    is_capital = (letters >= ord("A")) & (letters <= ord("Z"))
    loose: Array = (letters | is_capital * np.uint8(32)).view(stripped.dtype)
    whole = np.flatnonzero(np.strings.endswith(loose, b".0"))
    loose[whole] = np.strings.rstrip(np.strings.rstrip(loose[whole], b"0"), b".")
    trimmed = np.strings.lstrip(loose, b"0")
    return np.where(trimmed == b"", loose.astype("S1"), trimmed)

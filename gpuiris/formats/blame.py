"""Turns whatever goes wrong in reading an input into an error that names the input."""

import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from gpuiris.core.errors import InputError

# What the libraries that parse these files raise on damaged ones.
_UNREADABLE = (
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
DAMAGED_FILE = (
    "It may be truncated, or not of the format that its name says. Save or copy it again."
)


@contextmanager
def blamed(name: object, advice: str = DAMAGED_FILE) -> Iterator[None]:
    """Put `name` on any error. `advice` follows an error that a library raised."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise InputError(
            f"{name} cannot be opened ({error.strerror}). Check its path and permissions."
        ) from None
    except _UNREADABLE as error:
        raise InputError(f"{name} cannot be read ({error}). {advice}") from error

"""MATLAB's `.mat` files as named arrays, with the axes in the order that MATLAB shows."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.templates import MAX_BITS, Array
from gpuiris.formats.containers import Unread, Wanted, open_h5
from gpuiris.formats.values import template_bits

MAX_VALUES = 1 << 30  # in a variable of the formats before -v7.3, which is loaded whole
_NOT_MATRICES = ("struct", "object", "sparse", "function", "opaque", "unknown")


@contextmanager
def _scipy_errors() -> Iterator[None]:
    from scipy.io.matlab import MatReadError

    try:
        yield
    except (MatReadError, NotImplementedError, IndexError, UnboundLocalError) as error:
        raise ValueError(error) from None


def _headers(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    """Each variable's name, shape and class."""
    from scipy.io import whosmat

    with _scipy_errors():
        try:
            return list(whosmat(path))
        except TypeError:  # SciPy finds no shape for an object
            raise InputError(
                "it holds a MATLAB object, such as a string array or a table, or is damaged. "
                "Save matrices only, and text as cellstr(TEXT)."
            ) from None


@contextmanager
def open_mat(
    path: Path, wanted: Wanted, max_values: int = MAX_VALUES
) -> Iterator[Mapping[str, Any]]:
    from scipy.io import loadmat

    if h5py.is_hdf5(path):
        with open_h5(path, wanted) as datasets:
            yield datasets
        return
    headers = _headers(path)
    arrays: dict[str, Any] = {name: Unread(shape) for name, shape, _ in headers}
    for name, shape, kind in headers:
        if wanted(name) and kind in _NOT_MATRICES:
            raise InputError(f"'{name}' must be a full matrix, not a {kind}.")
        if wanted(name) and math.prod(shape) > max_values:
            raise InputError(f"'{name}' is {shape}, and may hold at most {max_values:,} values.")
    if names := list(filter(wanted, arrays)):
        with _scipy_errors():
            loaded = loadmat(path, variable_names=names)
        for name in names:
            is_text = loaded[name].dtype.kind == "U"  # a character matrix is padded with spaces
            arrays[name] = np.strings.rstrip(loaded[name]) if is_text else loaded[name]
    yield arrays


def variable_names(path: Path) -> list[str]:
    with open_mat(path, lambda name: False) as arrays:
        return list(arrays)


def read_bit_matrices(path: Path, names: tuple[str, ...]) -> list[Array]:
    """The variables of a file that holds one template, as booleans."""
    with open_mat(path, names.__contains__, MAX_BITS) as arrays:
        if not all(name in arrays for name in names):
            raise InputError(f"it needs the variables {names}, and has {tuple(arrays)[:10]}.")
        for name in names:
            if math.prod(arrays[name].shape) > MAX_BITS:
                raise InputError(f"'{name}' may hold at most {MAX_BITS:,} values.")
        return [template_bits(name, arrays[name][...]) for name in names]

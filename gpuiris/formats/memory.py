"""Inputs that a program passes: NumPy's arrays, masked arrays, tensors, lists and columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array
from gpuiris.formats.arrays import LABELS, role_of
from gpuiris.formats.containers import Unread
from gpuiris.formats.values import BitReader, on_host


def _is_on_disk(value: Any) -> bool:
    """True for an HDF5 dataset or the like, which is read a slice at a time."""
    is_array = isinstance(getattr(value, "dtype", None), np.dtype) and value.shape != ()
    return is_array and not hasattr(value, "__array_ufunc__")


def _bit_array(value: Any) -> Any:
    if _is_on_disk(value):
        return value
    is_list = isinstance(value, list | tuple)
    items = value if is_list else np.asanyarray(on_host(value))
    if not (is_list or (items.dtype == object and items.ndim)):
        return items
    # One template an item, as in a list, a column of pandas or a cell array of MATLAB.
    arrays = [np.asanyarray(on_host(item)) for item in (items if is_list else items.ravel())]
    if len({array.shape for array in arrays}) > 1:
        raise InputError("the templates differ in shape. Each geometry needs its own gallery.")
    return np.ma.stack(arrays) if any(map(np.ma.isMaskedArray, arrays)) else np.array(arrays)


def _label_array(value: Any, from_matlab: bool) -> Any:
    if _is_on_disk(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind == "U" and from_matlab:
        return np.strings.rstrip(value)  # a character matrix is padded with spaces
    if np.ma.isMaskedArray(value) or not isinstance(value, np.ndarray):
        value = on_host(value)
        if getattr(getattr(value, "dtype", None), "kind", None) == "f":
            # Floats keep their type, which says how many of their digits are exact.
            return np.ma.filled(np.asanyarray(value), np.nan)
        # Going through a list keeps long integers exact, and makes a masked label None.
        return np.array(value.tolist() if hasattr(value, "tolist") else value, object)
    return value


def _split_masked_codes(codes: Any, masks: Any, packed: bool) -> tuple[Array, Array]:
    """Plain codes and masks from a `numpy.ma` array of codes, in which masked means invalid."""
    hidden, shown = np.ma.getmaskarray(codes), codes.compressed()
    low, high = (shown.min(), shown.max()) if shown.size else (0, 1)
    # What lies under the mask need not be a bit: it is often NaN or a fill value.
    plain = np.where(hidden & (codes.data != low), high, codes.data)
    if masks is not None and masks.shape != hidden.shape:
        return plain, masks
    if packed:
        return plain, np.where(hidden, 0, 0xFF if masks is None else masks[...]).astype(np.uint8)
    return plain, ~hidden if masks is None else ~hidden & BitReader("masks").bits(masks[...])


def _refuse_code_with_mask(given: Any, codes: Any) -> None:
    is_pair = isinstance(given, tuple) and len(given) == 2
    if is_pair and (codes.ndim > 3 or np.mean(codes[1] > 0) > 0.6 > np.mean(codes[0] > 0)):
        raise InputError("they look like codes and their masks. Pass {'codes': ..., 'masks': ...}.")


def named_arrays(given: Any) -> dict[str, Any]:
    """A mapping, a data frame or bare codes, as `NamedArrays` takes them."""
    if not (isinstance(given, Mapping) or hasattr(given, "columns")):
        codes = _bit_array(given)
        _refuse_code_with_mask(given, codes)
        given = {"codes": codes}
    from_matlab = "__header__" in given  # as scipy.io.loadmat returns it
    arrays: dict[str, Any] = {}
    names: dict[str, str] = {}  # of each role
    for name in given:
        role = role_of(name)
        if role is None:
            try:
                arrays[str(name)] = Unread(tuple(np.shape(given[name])))
            except ValueError:  # a ragged list, or a pickled member of an opened .npz file
                arrays[str(name)] = Unread()
        elif (value := given[name]) is not None:
            is_bits = role not in (*LABELS, "columns", "encoder")
            arrays[name] = _bit_array(value) if is_bits else _label_array(value, from_matlab)
            names[role] = name
    codes_name, masks_name = names.get("codes", "codes"), names.get("masks", "masks")
    if np.ma.isMaskedArray(arrays.get(masks_name)):
        masks = arrays[masks_name]
        arrays[masks_name] = masks.filled(-1 if masks.min() == -1 else 0)
    if np.ma.isMaskedArray(codes := arrays.get(codes_name, ())):
        packed = "columns" in names and arrays[names["columns"]].item() != np.shape(codes)[-1]
        split = _split_masked_codes(codes, arrays.get(masks_name), packed)
        arrays[codes_name], arrays[masks_name] = split
    return arrays

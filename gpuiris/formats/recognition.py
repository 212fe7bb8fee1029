"""Tells each file's format from its name, and from its content where the name is not enough."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.formats.arrays import role_of
from gpuiris.formats.blame import blamed
from gpuiris.formats.containers import npy_shape, npy_start, open_h5, open_npz
from gpuiris.formats.mask_files import in_mask_folder, looks_like_mask
from gpuiris.formats.matlab import open_mat, variable_names
from gpuiris.formats.paths import InputFile
from gpuiris.formats.tools import FORMATS, hdbif, masek, open_iris, usit
from gpuiris.formats.tools.base import Format

NATIVE = "gpuiris"
OPENERS: dict[str, Callable[..., Any]] = {
    ".npz": open_npz,
    ".h5": open_h5,
    ".hdf5": open_h5,
    ".mat": open_mat,
}
NPY_CODE_ENDINGS = ("_codes.npy", "_code.npy", "codes.npy", ".npy")
NPY_MASK_ENDINGS = ("_masks.npy", "_mask.npy", "masks.npy")
CODE_SAMPLE, CODE_BALANCE = 1 << 18, 0.1  # values read, and how far from a half are set in a code

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".joblib")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".zst")
_TEMPLATE_NAME = re.compile(r"[ ._-](iris)?(code|tmpl|template)(\.\w+)*$|\.(npz|h5|jsonl?|mat)\.")
_ENDINGS = (*(ending for tool in FORMATS.values() for ending in tool.endings), *OPENERS, ".npy")


@dataclass(frozen=True)
class Recognised:
    """A file of templates, with its stem. `tool` is None for our native format."""

    file: InputFile
    tool: Format | None


@dataclass(frozen=True)
class PassedOver:
    """A file that is not read. `cause` is None for masks, and for what is clearly no template."""

    cause: str | None = None


def holds_codes(file: InputFile) -> bool:
    """Whether this is a file of named arrays with codes among them."""
    opener = OPENERS.get(file.path.suffix.lower())
    if opener is None:
        return False
    with blamed(file.path), opener(file.path, lambda name: False) as arrays:
        return any(role_of(name) == "codes" for name in arrays)


def _matlab(file: InputFile) -> Recognised | PassedOver:
    if file.ending([masek.CACHE_ENDING]):
        return PassedOver()
    with blamed(file.path):
        names = variable_names(file.path)
    if any(role_of(name) == "codes" for name in names):
        return Recognised(file.without(".mat"), None)
    if hdbif.MATLAB_VARIABLES[0] in names:
        return Recognised(file.without(file.ending(hdbif.MATLAB.endings) or ""), hdbif.MATLAB)
    if masek.VARIABLES[0] in names:
        return Recognised(file.without(".mat"), masek.FORMAT)
    return PassedOver(
        f"it has the variables {', '.join(names[:10]) or '(none)'}. Templates are named 'codes' "
        "and 'masks', or as Masek or HDBIF names them"
    )


def _npy_is_mask(file: InputFile) -> bool:
    """A word such as "mano" or "noise" in its name may be a person's name. The file holds codes
    all the same if it has a mask of its own, or if about half of its bits are set."""
    if not looks_like_mask(file):
        return False
    if any(file.path.with_name(file.stem + ending).exists() for ending in NPY_MASK_ENDINGS):
        return False
    if file.ending(NPY_MASK_ENDINGS) or in_mask_folder(file):
        return True
    values = npy_start(file.path, CODE_SAMPLE)
    is_numeric = values.dtype.kind in "biuf" and len(values) > 0
    return not (is_numeric and abs(np.mean(values > 0) - 0.5) < CODE_BALANCE)


def _npy(file: InputFile) -> Recognised | PassedOver:
    file = file.without(file.ending(NPY_CODE_ENDINGS) or "")
    with blamed(file.path):
        if _npy_is_mask(file) or (len(npy_shape(file.path)) < 2 and not file.named):
            return PassedOver()
    return Recognised(file, None)


def _ending(file: InputFile, tool: Format, forced: bool) -> str | None:
    """With --format, the extension alone is enough, and a named file needs not even that."""
    endings = list(tool.endings)
    if forced and (tool is not usit.FORMAT or usit.is_code_image(file.path)):
        endings += ["." + ending.rpartition(".")[2] for ending in tool.endings]
    if forced and file.named:
        endings.append(file.path.suffix.lower())
    return file.ending(endings)


def _why_unread(file: InputFile, forced: str | None) -> str | None:
    """Why a file is not read, if it looks as if it held templates."""
    if file.ending(_PICKLES):
        return "it is a pickle, which is unsafe to load. Save its arrays with numpy.savez"
    if file.ending(_ARCHIVES):
        return "it is compressed. Unpack it"
    if looks_like_mask(file):
        return None
    if forced and file.ending(_ENDINGS):
        return f"it is not of the format {forced}. Leave out --format to read it"
    if file.ending([".png"]) and usit.is_code_image(file.path):
        return "it has the size of a USIT code. Name it NAME_code.png, or pass --format usit"
    if file.named or _TEMPLATE_NAME.search(file.path.name.lower()):
        others = "" if forced else f" Pass --format: {', '.join([NATIVE, *FORMATS])}"
        return f"its name is of no known format.{others or ' Name it .npz, .npy, .h5 or .mat'}"
    return None


def _recognise(file: InputFile, forced: str | None) -> Recognised | PassedOver:
    suffix = file.path.suffix.lower()
    if file.path.is_dir():
        return PassedOver("it is a gallery. Name it as an input to read its records")
    if suffix == ".mat" and forced in (None, NATIVE, "masek", "hdbif"):
        return _matlab(file)
    tools = [] if forced == NATIVE else [FORMATS[forced]] if forced else list(FORMATS.values())
    if any(file.ending(tool.mask_endings) for tool in tools):
        return PassedOver()
    for tool in tools:
        if (ending := _ending(file, tool, forced is not None)) is not None:
            is_json = tool in (open_iris.JSON, open_iris.IRIS_MPC, open_iris.JSON_LINES)
            if is_json and not file.named and not open_iris.holds_templates(file.path):
                return PassedOver(f"it has no '{open_iris.KEY}'")
            return Recognised(file.without(ending), tool)
    if forced in (None, NATIVE) and suffix == ".npy":
        return _npy(file)
    if forced in (None, NATIVE) and suffix in OPENERS:
        if not file.named and looks_like_mask(file) and not holds_codes(file):
            return PassedOver()
        return Recognised(file.without(suffix), None)
    return PassedOver(_why_unread(file, forced))


def recognise(file: InputFile, forced: str | None) -> Recognised | PassedOver:
    """`forced` is the value of --format. A file that was named must be readable, or a mask."""
    try:
        verdict = _recognise(file, forced)
    except OSError as error:
        raise InputError(f"{file.path} cannot be opened ({error.strerror}).") from None
    if file.named and isinstance(verdict, PassedOver) and verdict.cause:
        raise InputError(f"{file.path} is not read: {verdict.cause}.")
    return verdict

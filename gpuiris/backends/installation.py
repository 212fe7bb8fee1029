"""Imports CuPy, says why that fails, and names the build of it that fits the machine's driver."""

import ctypes
import os
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from gpuiris.core.errors import BackendError

NOT_INSTALLED = "CuPy is not installed"

# The extra that installs CuPy for each major version of CUDA, the newest first.
EXTRAS = {13: "cuda", 12: "cuda12"}
CUDA_13_FROM_ARCHITECTURE = 75
_MAJOR_CAPABILITY, _MINOR_CAPABILITY = 75, 76  # values of CUdevice_attribute


def one_line(error: BaseException) -> str:
    """The line of a long message that names the cause. CuPy wraps an import's error in a page of
    advice, and a compiler's log may open with warnings."""
    text = str(error).rpartition("Original error:")[2]
    lines = [line.strip() for line in text.splitlines() if any(map(str.isalnum, line))]
    errors = [line for line in lines if "error" in line.lower()]
    return (errors or lines or [type(error).__name__])[0]


def driver_facts() -> tuple[int, int] | None:
    """The newest major version of CUDA that the driver runs, and the first card's architecture
    (90 for sm_90). None without a driver or a card."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, major, minor = (ctypes.c_int() for _ in range(3))
    failed = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_CAPABILITY, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_CAPABILITY, 0)
    )
    return None if failed else (version.value // 1000, 10 * major.value + minor.value)


def installation_advice() -> str:
    facts = driver_facts()
    if facts is None:
        return "no NVIDIA driver with a GPU was found"
    version, architecture = facts
    usable = min(version, 13 if architecture >= CUDA_13_FROM_ARCHITECTURE else 12)
    if usable not in EXTRAS:
        return f"the driver supports only CUDA {version}; update it to one for CUDA 12 or later"
    return f"this driver and GPU need gpuiris's `{EXTRAS[usable]}` extra"


def broken_installation(what: str, error: Exception) -> BackendError:
    return BackendError(f"{what} ({one_line(error)}); {installation_advice()}")


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    """A private folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="gpuiris-kernels-")


def cupy_cache_folder() -> str:
    """Where CuPy keeps compiled kernels, or a temporary folder if that cannot be written."""
    if "CUPY_CACHE_DIR" in os.environ:
        return os.environ["CUPY_CACHE_DIR"]
    usual = Path(os.path.expanduser("~/.cupy/kernel_cache"))  # noqa: PTH111 (there may be no home)
    existing = next(folder for folder in (usual, *usual.parents) if os.access(folder, os.F_OK))
    if usual.is_absolute() and os.access(existing, os.W_OK):
        return str(usual)
    return os.environ.setdefault("CUPY_CACHE_DIR", _temporary_cache().name)


def import_cupy() -> Any:
    cupy_cache_folder()  # CuPy creates that folder when it is imported
    try:
        return import_module("cupy")
    except Exception as error:  # a broken installation fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise BackendError(NOT_INSTALLED) from None
        raise broken_installation("CuPy cannot be imported", error) from error


def visible_gpus() -> list[str]:
    """Values for `CUDA_VISIBLE_DEVICES`, one for each GPU. Counting them starts no context."""
    try:
        count = import_cupy().cuda.runtime.getDeviceCount()
    except Exception:  # CuPy is missing, or has no driver
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(gpu) for gpu in range(count)]

"""Compiles and launches the kernels, and keeps arrays in device memory."""

import weakref
from collections import deque
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpuiris.templates import Array

OnDevice: TypeAlias = Any

THREADS = 256
FILTER_TILE = 128
FILTER_SHARED_BYTES = 61440
ROW_ALIGNMENT = 32
WORKING_BYTES = 3 << 30  # left free for patterns, lists and the segment that is passing through
PASSING_ARRAYS = 6


def kernel_folder() -> Path:
    """Inside the package when installed; beside it in a checkout."""
    package = Path(__file__).parents[2]
    return package / "_kernels" if (package / "_kernels").is_dir() else package.parent / "kernels"


def kernel_source(name: str) -> str:
    # One string, so that CuPy's cache notices a change to the header too.
    files = (kernel_folder() / "common.cuh", kernel_folder() / f"{name}.cu")
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def has_bit_tensor_cores(architecture: int) -> bool:
    """Earlier cards lack the 1-bit AND product, and later ones emulate it slowly."""
    return 80 <= architecture <= 90


def compile_options(tensor: bool) -> tuple[str, ...]:
    return "--std=c++17", f"-DTENSOR={int(tensor)}"


def padded_rows(packed: Array) -> Array:
    """Templates' codes or masks in the kernels' layout."""
    flat = packed.reshape(len(packed), packed.shape[1] * packed.shape[2])
    extra = -flat.shape[1] % ROW_ALIGNMENT
    return np.pad(flat, ((0, 0), (0, extra))) if extra else flat


class Device:
    """The current CUDA device, through the module `cupy`."""

    def __init__(self, cupy: Any, tensor: bool | None = None) -> None:
        self.cupy = cupy
        device = cupy.cuda.Device()
        self.name = cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
        self.architecture = int(device.compute_capability)
        self.tensor = has_bit_tensor_cores(self.architecture) if tensor is None else tensor
        self.room = int(0.9 * device.mem_info[0]) - WORKING_BYTES
        self._modules: dict[str, Any] = {}
        self._kernels: dict[str, Any] = {}
        self._copies: dict[int, OnDevice] = {}
        self._passing: deque[tuple[Array, OnDevice]] = deque(maxlen=PASSING_ARRAYS)

    def launch(self, name: str, threads: int, *arguments: Any, shared_bytes: int = 0) -> None:
        """Run `file.kernel` on at least `threads` threads. Every scalar argument is a C int."""
        if name not in self._kernels:
            file, function = name.split(".")
            if file not in self._modules:
                options = compile_options(self.tensor)
                self._modules[file] = self.cupy.RawModule(code=kernel_source(file), options=options)
            self._kernels[name] = self._modules[file].get_function(function)
            if shared_bytes:
                self._kernels[name].max_dynamic_shared_size_bytes = shared_bytes
        if threads:
            typed = tuple(np.int32(a) if isinstance(a, int | np.integer) else a for a in arguments)
            self._kernels[name](
                (-(-threads // THREADS),), (THREADS,), typed, shared_mem=shared_bytes
            )

    def upload(self, array: Any, dtype: Any = None) -> OnDevice:
        return self.cupy.asarray(np.ascontiguousarray(array, dtype))

    def holds(self, array: Array) -> bool:
        return id(array) in self._copies

    def resident(self, array: Array, pad: bool = False) -> OnDevice:
        """A device copy that lasts as long as `array`, while there is room.

        A search passes over the segments in a cycle, where evicting the oldest would evict every
        one before its next use. So the first that fit stay, and the rest stream through.
        """
        if self.holds(array):
            return self._copies[id(array)]
        for passing, copy in self._passing:
            if passing is array:
                return copy
        copy = self.upload(padded_rows(array) if pad else array)
        if copy.nbytes <= self.room:
            self.room -= copy.nbytes
            self._copies[id(array)] = copy
            weakref.finalize(array, self._release, id(array)).atexit = False
        else:
            self._passing.append((array, copy))
        return copy

    def _release(self, key: int) -> None:
        self.room += self._copies.pop(key).nbytes

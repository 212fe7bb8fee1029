"""Compiles and launches the kernels, and keeps arrays in device memory."""

import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpuiris.backends.cuda.tiles import Tile, candidates, usual
from gpuiris.core.templates import Array

OnDevice: TypeAlias = Any

THREADS = 256
STANDARD = "--std=c++17"
ROW_ALIGNMENT = 64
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


def padded_rows(packed: Array) -> Array:
    """Templates' codes or masks in the kernels' layout."""
    flat = packed.reshape(len(packed), packed.shape[1] * packed.shape[2])
    extra = -flat.shape[1] % ROW_ALIGNMENT
    return np.pad(flat, ((0, 0), (0, extra))) if extra else flat


class Device:
    """The current CUDA device, through the module `cupy`."""

    def __init__(self, cupy: Any, tile: Tile | None = None) -> None:
        self.cupy = cupy
        device = cupy.cuda.Device()
        properties = cupy.cuda.runtime.getDeviceProperties(device.id)
        self.name = properties["name"].decode()
        self.architecture = int(device.compute_capability)
        self.tiles = candidates(self.architecture, properties["sharedMemPerBlockOptin"])
        self.tile = tile or usual(self.name, self.tiles)
        self.threads = properties["multiProcessorCount"] * properties["maxThreadsPerMultiProcessor"]
        self.room = int(0.9 * device.mem_info[0]) - WORKING_BYTES
        self._modules: dict[str, Any] = {}
        self._kernels: dict[str, Any] = {}
        self._copies: dict[int, OnDevice] = {}
        self._passing: deque[tuple[Array, OnDevice]] = deque(maxlen=PASSING_ARRAYS)

    def launch(self, name: str, threads: int, *arguments: Any) -> None:
        """Run `file.kernel` on at least `threads` threads. Every scalar argument is a C int."""
        file, function = name.split(".")
        tiled = file == "filter"
        shared_bytes = self.tile.shared_bytes if tiled else 0
        if file not in self._modules:
            options = (STANDARD, *self.tile.options) if tiled else (STANDARD,)
            self._modules[file] = self.cupy.RawModule(code=kernel_source(file), options=options)
        if name not in self._kernels:
            self._kernels[name] = self._modules[file].get_function(function)
            if tiled:
                self._kernels[name].max_dynamic_shared_size_bytes = shared_bytes
        if threads:
            typed = tuple(np.int32(a) if isinstance(a, int | np.integer) else a for a in arguments)
            grid = (-(-threads // THREADS),)
            self._kernels[name](grid, (THREADS,), typed, shared_mem=shared_bytes)

    def _allocated(self, make: Callable[[], OnDevice]) -> OnDevice:
        """Another process may have taken memory since `room` was set. Copies then make way."""
        while True:
            try:
                return make()
            except MemoryError:
                if not self._copies and not self._passing:
                    raise
            self.room = min(self.room, 0)
            self._passing.clear()
            for key in list(self._copies)[len(self._copies) // 2 :]:
                del self._copies[key]

    def empty(self, shape: Any, dtype: Any) -> OnDevice:
        return self._allocated(lambda: self.cupy.empty(shape, dtype))

    def zeros(self, shape: Any, dtype: Any) -> OnDevice:
        return self._allocated(lambda: self.cupy.zeros(shape, dtype))

    def upload(self, array: Any, dtype: Any = None) -> OnDevice:
        """The host does not wait for this copy."""
        return self._allocated(lambda: self.cupy.asarray(np.ascontiguousarray(array, dtype)))

    def holds(self, array: Array) -> bool:
        return id(array) in self._copies

    def resident(self, array: Array, pad: bool = False, always: bool = False) -> OnDevice:
        """A device copy that lasts as long as `array`, while there is room or `always`.

        A search passes over the segments in a cycle, where evicting the oldest would evict every
        one before its next use. So the first that fit stay, and the rest stream through.
        """
        if self.holds(array):
            return self._copies[id(array)]
        for passing, copy in self._passing:
            if passing is array:
                return copy
        copy = self.upload(padded_rows(array) if pad else array)
        if always or copy.nbytes <= self.room:
            self.room -= copy.nbytes
            self._copies[id(array)] = copy
            weakref.finalize(array, self._release, id(array)).atexit = False
        else:
            self._passing.append((array, copy))
        return copy

    def _release(self, key: int) -> None:
        if key in self._copies:
            self.room += self._copies.pop(key).nbytes

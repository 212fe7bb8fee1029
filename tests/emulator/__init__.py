"""A stand-in for the little of CuPy that the backend uses, which runs kernels on the CPU.

It is stricter than CuPy: argument types must fit the kernel, fresh memory holds junk, and each
array ends at a page that cannot be touched.
"""

import ctypes
import mmap
import re
import subprocess
import tempfile
import weakref
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FAULTS = ["", "deadlock", "misaligned access", "access outside shared memory"]
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 120: 99 << 10}
_LIBC = ctypes.CDLL(None)


class DeviceArray:
    waits = 0  # copies to the host

    def __init__(self, data):
        self.data = data
        self.shape, self.size, self.nbytes = data.shape, data.size, data.nbytes

    def __len__(self):
        return len(self.data)

    def __getitem__(self, rows):
        assert isinstance(rows, int | slice)
        return DeviceArray(self.data[rows])

    def get(self):
        DeviceArray.waits += 1
        return self.data.copy()


def _allocate(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    guard = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, guard + mmap.PAGESIZE), np.uint8)
    memory[:guard] = 0xA5
    assert not _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0)
    start = (guard - size) // 16 * 16
    return memory[start : start + size].view(dtype).reshape(shape)


@cache
def _build(code, options):
    exports = "".join(f"\nEXPORT({name})" for name in kernel_names(code))
    flags = ["-O2", "-march=native", "-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]
    flags += ["-fsanitize=signed-integer-overflow,shift,alignment", "-fno-sanitize-recover=all"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        header = Path(__file__).with_name("cuda.h")
        command = ["g++", *options, *flags, "-shared", "-fPIC", "-include", header, "-xc++", "-"]
        subprocess.run([*command, "-o", library], input=code + exports, text=True, check=True)
        return ctypes.CDLL(library)


def kernel_names(code):
    return re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", code)


def _argument(value, kind):
    if not kind.startswith("*"):
        assert isinstance(value, np.generic) and value.dtype.str[1:] == kind, (value, kind)
        return ctypes.create_string_buffer(value.tobytes())
    data = value.data
    assert isinstance(value, DeviceArray) and data.flags.c_contiguous
    assert data.dtype.kind == "u" if kind == "*w" else data.dtype.str[1:] == kind[1:], kind
    return ctypes.c_void_p(data.ctypes.data)


class Kernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, cupy, library, name):
        self._cupy, self._name, self._launch = cupy, name, library[f"launch_{name}"]
        signature = library[f"signature_{name}"]
        signature.restype = ctypes.c_char_p
        self._kinds = signature().decode().split()

    def __call__(self, grid, block, arguments, shared_mem):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 1 << 31 and 0 < threads <= 1024 and threads % 32 == 0
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= self._cupy.shared_bytes
        held = [_argument(*pair) for pair in zip(arguments, self._kinds, strict=True)]
        addresses = (ctypes.c_void_p * len(held))(*map(ctypes.addressof, held))
        self._cupy.launched.append(self._name)
        backwards = ctypes.c_bool(self._cupy.backwards)
        fault = self._launch(blocks, threads, shared_mem, addresses, backwards)
        assert not fault, f"{self._name}: {FAULTS[fault]}"


class EmulatedCupy:
    """`backwards` runs blocks, warps and lanes in reverse. `edit` changes the kernels' source."""

    def __init__(self, architecture, backwards=False, free_bytes=80 << 30, edit=str):
        self.backwards, self._edit = backwards, edit
        self.launched, self.uploaded_bytes = [], 0
        device = SimpleNamespace(
            id=0, compute_capability=str(architecture), mem_info=(free_bytes,) * 2
        )
        self.shared_bytes, self.free_bytes = SHARED_BYTES[architecture], free_bytes
        properties = {"name": b"emulator", "sharedMemPerBlockOptin": self.shared_bytes}
        properties |= {"multiProcessorCount": 3, "maxThreadsPerMultiProcessor": 1024}
        runtime = SimpleNamespace(getDeviceProperties=lambda _: properties)
        self.cuda = SimpleNamespace(Device=lambda: device, runtime=runtime)

    def empty(self, shape, dtype):
        data = _allocate(shape, dtype)
        if data.nbytes > self.free_bytes:
            raise MemoryError
        self._change_free(-data.nbytes)
        weakref.finalize(data.base, self._change_free, data.nbytes)
        return DeviceArray(data)

    def _change_free(self, amount):
        self.free_bytes += amount

    def zeros(self, shape, dtype):
        return self._filled(shape, dtype, 0)

    def asarray(self, array):
        self.uploaded_bytes += array.nbytes
        return self._filled(array.shape, array.dtype, array)

    def _filled(self, shape, dtype, values):
        array = self.empty(shape, dtype)
        array.data[...] = values
        return array

    def RawModule(self, code, options):
        library = _build(self._edit(code), options)
        return SimpleNamespace(get_function=lambda name: Kernel(self, library, name))

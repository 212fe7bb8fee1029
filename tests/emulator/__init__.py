"""A stand-in for the little of CuPy that the backend uses, which runs kernels on the CPU.

It is stricter than CuPy. Argument types must fit the kernel, fresh memory holds junk, and each
array ends at a page that cannot be touched. Work on a second stream is put off until the host waits
for it, and fails if an array of the first stream has been freed by then.
"""

import ctypes
import getpass
import mmap
import re
import subprocess
import tempfile
import weakref
from collections import deque
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import xxhash
from filelock import FileLock

FAULTS = ["", "deadlock", "misaligned access", "access outside shared memory"]
FAULTS += ["misused mbarrier", "misused wgmma"]
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 120: 99 << 10}
HEADERS = [Path(__file__).with_name(name) for name in ("cuda.h", "hopper.h")]
_LIBC = ctypes.CDLL(None)


class Allocation:
    def __init__(self, stream):
        self.stream = stream


class DeviceArray:
    def __init__(self, cupy, data, allocation):
        self._cupy, self.data, self.allocation = cupy, data, allocation
        self.shape, self.size, self.dtype = data.shape, data.size, data.dtype

    def __len__(self):
        return len(self.data)

    def __getitem__(self, rows):
        assert isinstance(rows, int | slice)
        return DeviceArray(self._cupy, self.data[rows], self.allocation)

    def set(self, array):
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        self._cupy.uploaded_bytes += array.nbytes
        data = self.data
        self._cupy.stream.submit(lambda: np.copyto(data, array), [self])

    def get(self, out=None, blocking=True):
        copy = np.empty_like(self.data) if out is None else out
        assert (copy.shape, copy.dtype) == (self.shape, self.dtype)
        data = self.data
        self._cupy.stream.submit(lambda: np.copyto(copy, data), [self])
        if blocking:
            self._cupy.stream.synchronize()
        return copy


class Event:
    def __init__(self, stream):
        self._stream, self._position = stream, stream.submitted

    @property
    def done(self):
        return self._stream.submitted - len(self._stream.waiting) >= self._position

    def synchronize(self):
        self._stream.cupy.waits += 1
        while not self.done:
            self._stream.waiting.popleft()()


class Stream:
    """The default stream runs its work at once."""

    def __init__(self, cupy, non_blocking=False):
        self.cupy, self._deferred, self.waiting, self.submitted = cupy, non_blocking, deque(), 0

    def __enter__(self):
        assert self.cupy.stream is not self
        self._outer, self.cupy.stream = self.cupy.stream, self

    def __exit__(self, *error):
        self.cupy.stream = self._outer

    def submit(self, work, arrays):
        foreign = [weakref.ref(a.allocation) for a in arrays if a.allocation.stream is not self]

        def run():
            assert all(alive() for alive in foreign), "another stream freed an array in use"
            work()

        self.submitted += 1
        self.waiting.append(run) if self._deferred else run()

    def record(self):
        return Event(self)

    def wait_event(self, event):
        assert event.done

    def synchronize(self):
        self.record().synchronize()


def _allocate(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    guard = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, guard + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    memory[: min(guard, 1 << 18)] = 0xA5
    assert not _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0)
    start = (guard - size) // 16 * 16
    return memory[start : start + size].view(dtype).reshape(shape)


def kernel_names(code, options):
    """The kernels in the source. hopper.cu has one of its two, by whether DEPTH is defined, and
    with RUNS there is only the screen."""
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", code)
    if "#ifdef DEPTH" in code:
        return [names[not any(option.startswith("-DDEPTH") for option in options)]]
    return names[:1] if "-DRUNS=1" in options else names


@cache
def _build(code, options):
    """Libraries are kept on disk by their content, and shared between processes."""
    code += "".join(f"\nEXPORT({name})" for name in kernel_names(code, options))
    flags = ["-O2", "-march=native", "-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]
    flags += ["-fsanitize=signed-integer-overflow,shift,alignment", "-fno-sanitize-recover=all"]
    flags += [option for option in options if not option.startswith("-arch")]
    for header in HEADERS[: 1 + ("-arch=sm_90a" in options)]:
        flags += ["-include", str(header)]
    folder = Path(tempfile.gettempdir(), f"gpuiris-emulator-{getpass.getuser()}")
    folder.mkdir(0o700, exist_ok=True)
    content = repr((code, flags, [header.read_text() for header in HEADERS]))
    library = folder / f"{xxhash.xxh3_128_hexdigest(content.encode())}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            command = ["g++", *flags, "-shared", "-fPIC", "-xc++", "-", "-o", f"{library}.new"]
            subprocess.run(command, input=code, text=True, check=True)
            Path(f"{library}.new").rename(library)
    return ctypes.CDLL(library)


def _argument(value, kind):
    if not kind.startswith("*"):
        assert isinstance(value, np.generic) and value.dtype.str[1:] == kind[1:], (value, kind)
        return ctypes.create_string_buffer(value.tobytes())
    assert isinstance(value, DeviceArray) and value.data.flags.c_contiguous
    assert value.dtype.kind == "u" if kind == "*w " else value.dtype.str[1:] == kind[1:], kind
    return ctypes.c_void_p(value.data.ctypes.data)


class Kernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, cupy, library, name):
        self._cupy, self._name, self._launch = cupy, name, library[f"launch_{name}"]
        signature = library[f"signature_{name}"]
        signature.restype = ctypes.c_char_p
        self._kinds = re.findall("...", signature().decode())

    def __call__(self, grid, block, arguments, shared_mem):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 1 << 31 and 0 < threads <= 1024 and threads % 32 == 0
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= self._cupy.shared_bytes
        values = [_argument(*pair) for pair in zip(arguments, self._kinds, strict=True)]
        arrays = [argument for argument in arguments if isinstance(argument, DeviceArray)]
        self._cupy.launched.append(self._name)

        def run(memory=[array.data for array in arrays]):  # noqa: B006 (keeps the pages mapped)
            addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            backwards = ctypes.c_bool(self._cupy.backwards)
            fault = self._launch(blocks, threads, shared_mem, addresses, backwards)
            assert not fault, f"{self._name}: {FAULTS[fault]}"

        self._cupy.stream.submit(run, arrays)


class EmulatedCupy:
    """`backwards` runs blocks, warps and lanes in reverse. `edit` changes the kernels' source."""

    __version__ = "emulated"

    def __init__(self, architecture, backwards=False, free_bytes=256 << 20, edit=str):
        self.backwards, self._edit = backwards, edit
        self.launched, self.uploaded_bytes, self.waits = [], 0, 0
        self.shared_bytes, self.free_bytes = SHARED_BYTES[architecture], free_bytes
        self.stream = Stream(self)
        device = SimpleNamespace(
            id=0, compute_capability=str(architecture), mem_info=(free_bytes,) * 2
        )
        properties = {"name": b"emulator", "multiProcessorCount": 2}
        self.cuda = SimpleNamespace(
            Device=lambda: device,
            Stream=lambda non_blocking: Stream(self, non_blocking),
            get_current_stream=lambda: self.stream,
            alloc_pinned_memory=lambda size: bytearray(b"\xa5") * size,
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            runtime=SimpleNamespace(
                getDeviceProperties=lambda _: properties,
                getDeviceCount=lambda: 1,
                driverGetVersion=lambda: 13000,
            ),
        )

    def get_default_memory_pool(self):
        """Arrays are not pooled here; `pool.py` models that."""
        return SimpleNamespace(
            get_limit=int,
            total_bytes=int,
            set_limit=lambda size: None,
            free_all_blocks=lambda: None,
        )

    def empty(self, shape, dtype):
        data, allocation = _allocate(shape, dtype), Allocation(self.stream)
        if data.nbytes > self.free_bytes:
            raise MemoryError
        self._change_free(-data.nbytes)
        weakref.finalize(allocation, self._change_free, data.nbytes)
        return DeviceArray(self, data, allocation)

    def _change_free(self, amount):
        self.free_bytes += amount

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        array.data[...] = 0
        return array

    def RawModule(self, code, options):
        library = _build(self._edit(code), options)
        return SimpleNamespace(get_function=lambda name: Kernel(self, library, name))

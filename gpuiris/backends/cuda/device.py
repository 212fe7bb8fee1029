"""The device: compiles and launches kernels, moves arrays, and orders its two streams.

Uploads and the calls that the host waits for run on the *current* stream. Searches run on a
second stream, the *queue*, so that neither holds the other up. CuPy reuses freed memory at once
within the stream that allocated it. So whatever the queue reads from the current stream is held
until the queue has passed that point.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from gpuiris.core.errors import FaultyKernelError
from gpuiris.core.templates import Array, chunks
from gpuiris.core.threads import parallel

OnDevice: TypeAlias = Any
Event: TypeAlias = Any

THREADS, WARP = 256, 32
STANDARD = "--std=c++17"
MAX_CONSTANTS = 64
STAGED_BYTES = 1 << 25  # of an upload, in one pinned buffer
COPIED_BYTES = 1 << 22  # into that buffer by one thread
USABLE_SHARE = 0.9  # of the free memory. The rest is for the kernels' code, and other processes.
OUT_OF_MEMORY = 2  # the status, in both CUDA's runtime and its driver
REPORT = "Use --backend cpu, and report this with the output of `gpuiris doctor`."


def kernel_folder() -> Path:
    """Inside the package when installed; beside it in a checkout."""
    package = Path(__file__).parents[2]
    return package / "_kernels" if (package / "_kernels").is_dir() else package.parent / "kernels"


@cache
def kernel_source(file: str) -> str:
    # One string, so that CuPy's cache notices a change to the header too.
    paths = (kernel_folder() / "common.cuh", kernel_folder() / f"{file}.cu")
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


class Kernel(NamedTuple):
    """A function of `kernels/FILE.cu`, compiled with `options`, and the shape of its blocks."""

    file: str
    function: str
    options: tuple[str, ...] = ()
    threads: int = THREADS
    shared_bytes: int = 0


class Long(int):
    """A kernel's argument of 64 bits. Any other whole number is passed as a C int."""


def _typed(argument: Any) -> Any:
    if isinstance(argument, int | np.integer | np.bool_):
        return np.int64(argument) if isinstance(argument, Long) else np.int32(argument)
    return argument


@contextmanager
def _typed_errors() -> Iterator[None]:
    """CUDA reports a kernel's fault at whichever call comes next. CuPy raises that as a
    `RuntimeError` with a `status`."""
    try:
        yield
    except RuntimeError as error:
        if not hasattr(error, "status"):
            raise
        if error.status == OUT_OF_MEMORY:
            raise MemoryError(str(error)) from error
        raise FaultyKernelError(f"The GPU reports a fault: {error}. {REPORT}") from error


class Device:
    """The current CUDA device, through the module `cupy`.

    Its arrays may take `usable_bytes` of the `free_bytes`, and CuPy's pool is held to that.
    `make_room` is called when an allocation fails, and says whether it freed anything. `lock`
    lets several threads search at once: it keeps one step's launches together.
    """

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        device = cupy.cuda.Device()
        properties = cupy.cuda.runtime.getDeviceProperties(device.id)
        self.name = properties["name"].decode()
        self.architecture = int(device.compute_capability)
        self.processors = int(properties["multiProcessorCount"])
        self._pool = pool = cupy.get_default_memory_pool()
        limit = pool.get_limit() or math.inf  # from CUPY_GPU_MEMORY_LIMIT
        self.free_bytes = int(min(device.mem_info[0], limit))
        self.usable_bytes = int(USABLE_SHARE * self.free_bytes)
        # Without a limit, the pool keeps what is freed until the card is full.
        pool.set_limit(size=int(min(pool.total_bytes() + self.usable_bytes, limit)))
        self.make_room: Callable[[], bool] = lambda: False
        self.lock = threading.RLock()
        self._queue = cupy.cuda.Stream(non_blocking=True)
        self.queue_end: Event = self._queue.record()
        self._modules: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._functions: dict[Kernel, Any] = {}
        self._constants: dict[Any, OnDevice] = {}
        self._held: deque[tuple[Event, Any]] = deque()
        self._staged: deque[tuple[Event, Array]] = deque()

    def compile(self, kernel: Kernel) -> Any:
        """CuPy's function for the kernel. Only the first call compiles."""
        if kernel not in self._functions:
            module = (kernel.file, kernel.options)
            if module not in self._modules:
                source, options = kernel_source(kernel.file), (STANDARD, *kernel.options)
                self._modules[module] = self.cupy.RawModule(code=source, options=options)
            function = self._modules[module].get_function(kernel.function)
            if kernel.shared_bytes:
                function.max_dynamic_shared_size_bytes = kernel.shared_bytes
            self._functions[kernel] = function
        return self._functions[kernel]

    @_typed_errors()
    def launch_blocks(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        if blocks:
            typed = tuple(map(_typed, arguments))
            function = self.compile(kernel)
            function((int(blocks),), (kernel.threads,), typed, shared_mem=kernel.shared_bytes)

    def launch(self, name: str, threads: int, *arguments: Any) -> None:
        """Run `file.function` on at least `threads` threads."""
        file, function = name.split(".")
        self.launch_blocks(Kernel(file, function), -(-threads // THREADS), *arguments)

    @contextmanager
    def queued(self, *held: Any) -> Iterator[None]:
        """Launch on the queue, after all that has been started so far. The objects `held` are
        kept alive until that work is done, which `queue_end` then marks."""
        with self.lock, _typed_errors():
            self._queue.wait_event(self.cupy.cuda.get_current_stream().record())
            try:
                with self._queue:
                    yield
            finally:
                self.queue_end = self._queue.record()
                self._held.append((self.queue_end, held))
                self._release()

    @_typed_errors()
    def wait(self, event: Event) -> None:
        if not event.done:
            event.synchronize()
        self._release()

    def free_unused_memory(self) -> None:
        """Finish the queue, and give the memory that no array uses back to the card."""
        with self.lock:
            self.wait(self.queue_end)
            self._constants.clear()  # a small array can keep a large block of the pool
            self._pool.free_all_blocks()

    def _release(self) -> None:
        """Drop the objects that were held for work which is now done."""
        with self.lock:
            for waiting in (self._held, self._staged):
                while waiting and waiting[0][0].done:
                    waiting.popleft()

    def _allocate(self, allocator: Callable[..., OnDevice], shape: Any, dtype: Any) -> OnDevice:
        """The pool may be too fragmented, or another process may have taken memory since the
        start. Resident blocks then make way."""
        while True:
            try:
                with _typed_errors():
                    return allocator(shape, dtype)
            except MemoryError:
                with self.lock:
                    if self._held:
                        self.wait(self._held[-1][0])
                    elif not self.make_room():
                        raise

    def empty(self, shape: Any, dtype: Any) -> OnDevice:
        return self._allocate(self.cupy.empty, shape, dtype)

    def zeros(self, shape: Any, dtype: Any) -> OnDevice:
        return self._allocate(self.cupy.zeros, shape, dtype)

    def _pinned(self, shape: tuple[int, ...], dtype: Any) -> Array:
        count = math.prod(shape)
        memory = self.cupy.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize)
        return np.frombuffer(memory, dtype, count).reshape(shape)

    def upload(self, array: Any, dtype: Any = None) -> OnDevice:
        return self.upload_joined([np.asarray(array, dtype)])

    def constant(self, values: Any, dtype: Any) -> OnDevice:
        """A small table that kernels only read. The latest few are not uploaded again."""
        array = np.ascontiguousarray(values, dtype)
        key = (array.dtype.str, array.shape, xxhash.xxh3_128_digest(array.data))
        with self.lock:
            uploaded = self._constants.pop(key, None)
            self._constants[key] = self.upload(array) if uploaded is None else uploaded
            if len(self._constants) > MAX_CONSTANTS:
                del self._constants[next(iter(self._constants))]
            return self._constants[key]

    @_typed_errors()
    def upload_joined(self, parts: Sequence[Array], spare: int = 0) -> OnDevice:
        """The arrays one after another, then `spare` rows of zeros. The host copies them to pinned
        memory, on all its threads, and does not wait for the transfer."""
        if spare:
            parts = [*parts, np.zeros((spare, *parts[0].shape[1:]), parts[0].dtype)]
        joined = self.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        start = 0
        for part in (part for part in parts if part.size):
            row_bytes = part.nbytes // len(part)
            for rows in chunks(len(part), max(1, STAGED_BYTES // row_bytes)):
                source = part[rows]
                staged = self._pinned(source.shape, source.dtype)
                pieces = chunks(len(source), max(1, COPIED_BYTES // row_bytes))
                parallel(lambda pair: np.copyto(*pair), [(staged[p], source[p]) for p in pieces])
                joined[start + rows.start : start + rows.stop].set(staged)
                self._staged.append((self.cupy.cuda.get_current_stream().record(), staged))
                self._release()
            start += len(part)
        return joined

    @_typed_errors()
    def download(self, array: OnDevice) -> Array:
        """Waits for the current stream, and not for the queue."""
        copy: Array = array.get()
        return copy

    def start_download(self, array: OnDevice) -> Array:
        """Call this within `queued`. The copy may be read once that work is done."""
        copy = self._pinned(array.shape, array.dtype)
        array.get(out=copy, blocking=False)
        self._held.append((self._queue.record(), copy))
        return copy

"""Vector registers for Numba, as LLVM intrinsics.

LLVM lowers these to AVX-512, AVX2 or NEON, whichever the host has. Addresses are plain integers
and nothing is bounds-checked, so a caller must hold a reference to the array that it addresses.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_jitable, register_model

from gpuiris.core.templates import Array

_FEATURES = numba.config.CPU_FEATURES
WORDS = 8 if "+avx512f" in (get_host_cpu_features() if _FEATURES is None else _FEATURES) else 4
BYTES = 8 * WORDS
LANES = 64 * WORDS

I64 = ir.IntType(64)
REGISTER = ir.VectorType(I64, WORDS)

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}

Result = TypeVar("Result")
Vector: TypeAlias = Any
Emit: TypeAlias = Callable[..., Any]


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Vector")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, REGISTER)


def _source_digest() -> str:
    """A digest of every file that a kernel can take code or a constant from."""
    package = Path(__file__).parents[2]
    files = [*package.glob("backends/cpu/*.py"), *package.glob("core/*.py")]
    files += [package / "backends" / name for name in ("protocol.py", "spectra.py")]
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in sorted(files)))


_SOURCE_DIGEST = _source_digest()


def kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile on first use, without the GIL, and keep the machine code on disk if possible."""
    # Numba checks only a kernel's own file before it uses cached code, and would miss a change to
    # a helper in another file. It names the cache after the function, so the name holds a digest.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache folder is writable, so each process compiles anew
        compiled.enable_caching()
    return cast(Callable[..., Result], compiled)


def helper(function: Callable[..., Result]) -> Callable[..., Result]:
    """A part of kernels, which compiles faster since Python need not call it."""
    return cast(Callable[..., Result], register_jitable(**_OPTIONS)(function))


def primitive(result: Any, *arguments: Any) -> Callable[[Emit], Callable[..., Any]]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into a function that kernels call."""

    def wrap(emit: Emit) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = signature.args[0]
            items = cgutils.unpack_tuple(builder, values[0])
            converted = [
                context.cast(builder, item, kind, wanted)
                for item, kind, wanted in zip(items, given, arguments, strict=True)
            ]
            value = emit(builder, *converted)
            return context.get_dummy_value() if result is types.none else value

        def declare(typing: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        return cast(Callable[..., Any], intrinsic(declare))

    return wrap


def emit_load(builder: Any, address: Any, kind: Any = REGISTER) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_splat(builder: Any, value: Any, count: int = WORDS) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, I64(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), count)(None))


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_logic(builder: Any, table: int, a: Any, b: Any, c: Any) -> Any:
    """Any function of three bits, by its truth `table`, as one instruction. Only for AVX-512."""
    name = "llvm.x86.avx512.pternlog.q.512"
    return emit_call(builder, name, REGISTER, a, b, c, ir.IntType(32)(table))


def emit_carry(builder: Any, a: Any, b: Any, low: Any) -> Any:
    """A full adder's carry, from two of its three inputs and their sum."""
    if WORDS == 8:
        return emit_logic(builder, 0xD4, a, b, low)
    return builder.or_(builder.and_(a, b), builder.and_(builder.xor(a, b), builder.not_(low)))


def _operation(name: str) -> Callable[..., Any]:
    return primitive(vector, vector, vector)(lambda builder, a, b: getattr(builder, name)(a, b))


word = types.int64
load = primitive(vector, word)(emit_load)
store = primitive(types.none, word, vector)(emit_store)
splat = primitive(vector, word)(emit_splat)
load_word = primitive(word, word)(lambda builder, address: emit_load(builder, address, I64))
store_word = primitive(types.none, word, word)(emit_store)
both, either, differ = _operation("and_"), _operation("or_"), _operation("xor")
add, shift_left, shift_right = _operation("add"), _operation("shl"), _operation("lshr")


@primitive(vector, vector)
def count_ones(builder: Any, value: Any) -> Any:
    return emit_call(builder, f"llvm.ctpop.v{WORDS}i64", REGISTER, value)


@primitive(word, vector)
def total(builder: Any, value: Any) -> Any:
    return emit_call(builder, f"llvm.vector.reduce.add.v{WORDS}i64", I64, value)


@primitive(types.boolean, vector)
def any_set(builder: Any, value: Any) -> Any:
    merged = emit_call(builder, f"llvm.vector.reduce.or.v{WORDS}i64", I64, value)
    return builder.icmp_unsigned("!=", merged, I64(0))


@primitive(word, word)
def word_ones(builder: Any, value: Any) -> Any:
    return builder.ctpop(value)


@primitive(word, word)
def trailing_zeros(builder: Any, value: Any) -> Any:
    return builder.cttz(value, ir.IntType(1)(0))


@primitive(types.none, word, word, word)
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@primitive(types.none, word)
def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    read, every_cache, data = map(ir.IntType(32), (0, 3, 1))
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, every_cache, data)


@helper
def address(array: Array) -> int:
    return int(np.int64(array.ctypes.data))


@helper
def keep_alive(array: Array) -> None:
    """Keep Numba from freeing `array` before this call, where code uses only its address."""
    prefetch(address(array))


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return np.ndarray(shape, dtype, raw, start)


def frozen(array: Array, dtype: Any = None) -> Array:
    """A contiguous read-only view, so that mapped and in-memory arrays share one compilation."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view

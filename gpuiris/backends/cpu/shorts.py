"""The vector registers of `vectors.py` as lanes of 16 bits, and transposes of whole registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from gpuiris.backends.cpu.vectors import (
    BYTES,
    I64,
    REGISTER,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
    primitive,
    vector,
    word,
)

SHORTS = BYTES // 2  # in a register
I16, I32 = ir.IntType(16), ir.IntType(32)
OF_SHORTS = ir.VectorType(I16, SHORTS)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    def on_registers(builder: Any, a: Any, b: Any) -> Any:
        result = emit(builder, builder.bitcast(a, OF_SHORTS), builder.bitcast(b, OF_SHORTS))
        return builder.bitcast(result, REGISTER)

    return primitive(vector, vector, vector)(on_registers)


def _operation(name: str) -> Callable[..., Any]:
    return _lanewise(lambda builder, a, b: getattr(builder, name)(a, b))


def _intrinsic(name: str) -> Callable[..., Any]:
    return _lanewise(
        lambda builder, a, b: emit_call(builder, f"llvm.{name}.v{SHORTS}i16", OF_SHORTS, a, b)
    )


add, subtract, multiply = _operation("add"), _operation("sub"), _operation("mul")
shift_left, shift_right, shift_signed = _operation("shl"), _operation("lshr"), _operation("ashr")
larger, smaller, larger_signed = _intrinsic("umax"), _intrinsic("umin"), _intrinsic("smax")


@primitive(vector, word)
def splat(builder: Any, value: Any) -> Any:
    return builder.bitcast(emit_splat(builder, builder.trunc(value, I16), SHORTS), REGISTER)


@primitive(word, vector, vector, vector, vector)
def dot(builder: Any, *registers: Any) -> Any:
    """The sum of a * b + c * d over the signed lanes. It must fit int32."""
    wide = ir.VectorType(I32, SHORTS)
    a, b, c, d = (builder.sext(builder.bitcast(each, OF_SHORTS), wide) for each in registers)
    products = builder.add(builder.mul(a, b), builder.mul(c, d))
    total = emit_call(builder, f"llvm.vector.reduce.add.v{SHORTS}i32", I32, products)
    return builder.sext(total, I64)


def emit_transposed(builder: Any, lines: list[Any]) -> list[Any]:
    """A square of vectors. Interleaving its two halves log2(size) times transposes it."""
    size, half = len(lines), len(lines) // 2
    orders = [
        ir.Constant(ir.VectorType(I32, size), [first + i // 2 + i % 2 * size for i in range(size)])
        for first in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        lines = [
            builder.shuffle_vector(lines[line], lines[half + line], order)
            for line in range(half)
            for order in orders
        ]
    return lines


@primitive(types.none, word, word, word, word)
def transpose(builder: Any, source: Any, source_stride: Any, target: Any, stride: Any) -> None:
    """A square of SHORTS x SHORTS, whose lines lie so many bytes apart."""

    def line(start: Any, step: Any, number: int) -> Any:
        return builder.add(start, builder.mul(step, I64(number)))

    lines = [emit_load(builder, line(source, source_stride, i), OF_SHORTS) for i in range(SHORTS)]
    for number, value in enumerate(emit_transposed(builder, lines)):
        emit_store(builder, line(target, stride, number), value)

"""A vector of float32 lanes for Numba, in generic LLVM IR. Offsets into arrays are flat and unchecked.

Nothing here or in the kernels uses fast-math, so the compiler may not reorder a sum.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from sluiceway.kernels.cpu.jit import emit_address, emit_named_call, inline, intrinsic
from sluiceway.kernels.cpu.target import LANES

Vector = Any  # exists only inside compiled code

INT = ir.IntType(32)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    pass


vector = VectorType("Vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: vector if left == right == vector else None)
    lower_builtin(operation, VectorType, VectorType)(lambda _, builder, __, args: getattr(builder, instruction)(*args))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def emit_splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def emit_widened(builder: Any, pairs: Any) -> list[Any]:
    """The bfloat16 in the low halves of these words, and those in the high halves."""
    low, high = builder.shl(pairs, INTS([16] * LANES)), builder.and_(pairs, INTS([-1 << 16] * LANES))
    return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]


def emit_prefetch(builder: Any, address: Any) -> None:
    for_reading, into_every_level, as_data = INT(0), INT(3), INT(1)
    emit_named_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data)


def emit_multiply_add(builder: Any, *operands: Any) -> Any:
    return emit_named_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *operands)


def _emit_first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, INT)))


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return vector(types.float32), lambda context, builder, signature, args: emit_splat(builder, args[0])


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return vector(vector, vector, vector), lambda context, builder, signature, args: emit_multiply_add(builder, *args)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(emit_address(context, builder, array, args[0], args[1], FLOATS), align=4)

    return vector(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], emit_address(context, builder, array, args[0], args[1], FLOATS), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def store_low_bytes(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """The lowest byte of each lane's bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        low = builder.trunc(builder.bitcast(args[2], INTS), ir.VectorType(ir.IntType(8), LANES))
        builder.store(low, emit_address(context, builder, array, args[0], args[1], low.type), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def store_bfloat16(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Rounded to the nearest, two to a word. A NaN whose fraction is all ones does not survive."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rounded = builder.lshr(builder.add(builder.bitcast(args[2], INTS), INTS([0x8000] * LANES)), INTS([16] * LANES))
        halves = builder.trunc(rounded, ir.VectorType(ir.IntType(16), LANES))
        builder.store(halves, emit_address(context, builder, array, args[0], args[1], halves.type), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def _load_masked(_: Any, array: Any, offset: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = (
            emit_address(context, builder, array, args[0], args[1], FLOATS),
            _emit_first_lanes(builder, args[2]),
        )
        return emit_named_call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, INT(4), mask, FLOATS(None))

    return vector(array, types.intp, types.intp), emit


@intrinsic
def _store_masked(_: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = (
            emit_address(context, builder, array, args[0], args[1], FLOATS),
            _emit_first_lanes(builder, args[2]),
        )
        emit_named_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), args[3], address, INT(4), mask)

    return types.void(array, types.intp, types.intp, vector), emit


@inline
def load_up_to(array: Any, offset: int, count: int) -> Vector:
    """Touches at most `count` elements. The other lanes are zero."""
    return load(array, offset) if count >= LANES else _load_masked(array, offset, count)


@inline
def store_up_to(array: Any, offset: int, count: int, value: Vector) -> None:
    if count >= LANES:
        store(array, offset, value)
    else:
        _store_masked(array, offset, count, value)


def _emit_half(builder: Any, pairs: Any, index: Any) -> Any:
    low, high = emit_widened(builder, builder.bitcast(pairs, INTS))
    return builder.select(builder.trunc(index, ir.IntType(1)), high, low)


@intrinsic
def half_of_pairs(_: Any, pairs: Any, index: Any) -> Any:
    """The low or high bfloat16 of each lane, widened."""
    return vector(vector, types.intp), lambda context, builder, signature, args: _emit_half(builder, *args)


@intrinsic
def load_weights(_: Any, array: Any, offset: Any, index: Any) -> Any:
    """The vector at `index` in the run of weights that starts at `offset`, widened exactly.

    Numba has no 16-bit floats, so a uint16 array holds float16, and a uint32 array holds pairs of bfloat16: an even
    vector lies in the low halves of its words and the next one in the high halves. A shift or a mask widens either.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        weights, start, position = args

        def read(kind: Any, position: Any) -> Any:
            at = builder.add(start, builder.mul(position, position.type(LANES)))
            return builder.load(emit_address(context, builder, array, weights, at, kind), align=2)

        if array.dtype == types.float32:
            return read(FLOATS, position)
        if array.dtype == types.uint16:
            return builder.fpext(read(ir.VectorType(ir.HalfType(), LANES), position), FLOATS)
        return _emit_half(builder, read(INTS, builder.lshr(position, position.type(1))), position)

    return vector(array, types.intp, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """A hint that never faults, wherever it points."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, emit_address(context, builder, array, args[0], args[1], ir.IntType(8)))

    return types.void(array, types.intp), emit


@intrinsic
def keep_first(_: Any, count: Any, value: Any, rest: Any) -> Any:
    """The first `count` lanes of `value`, then those of `rest`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_emit_first_lanes(builder, args[0]), args[1], args[2])

    return vector(types.intp, vector, vector), emit


@intrinsic
def where_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """A NaN is not greater than anything."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return vector(vector, vector, vector, vector), emit


def _define_reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, distance = args[0], LANES
        while distance := distance // 2:
            partners = builder.shuffle_vector(value, value, INTS([lane ^ distance for lane in range(LANES)]))
            value = combine(builder, value, partners)
        return builder.extract_element(value, INT(0))

    return intrinsic(lambda _, value: (types.float32(vector), emit))


sum_lanes = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
max_lanes = _define_reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def _shift_into_exponent(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], INTS), INTS([23] * LANES)), FLOATS)

    return vector(vector), emit


LOG2_E = float(np.log2(np.e))
# Adding this rounds to a whole number, and leaves that number plus float32's exponent bias in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
# Polynomials for 2**x from -0.5 to 0.5, good to 1e-7 and to 1e-4.
_FINE = 0.0013264727, 0.0096715126, 0.0555073374, 0.2402224209, 0.6931469776, 1.0
_ROUGH = 0.05500893, 0.24221096, 0.69328293, 1.0


def _define_power(base_log2: float, polynomial: tuple[float, ...]) -> Callable[[Vector], Vector]:
    """base**x for x <= 0. Exactly 1 at zero, and exactly 0 for NaN and below 2**-126.5."""
    high = float(np.float32(base_log2))
    low, lowest, first, others = base_log2 - high, -127 / base_log2, polynomial[0], polynomial[1:]

    def power(x: Vector) -> Vector:
        x = where_greater(x, splat(lowest), x, splat(lowest))
        rounded = multiply_add(x, splat(high), splat(_ROUNDER))
        rest, series = multiply_add(x, splat(high), splat(_ROUNDER) - rounded), splat(first)
        if low:
            rest = multiply_add(x, splat(low), rest)
        for coefficient in others:
            series = multiply_add(series, rest, splat(coefficient))
        return series * _shift_into_exponent(rounded)

    return inline(power)


exp, exp2 = _define_power(LOG2_E, _FINE), _define_power(1.0, _FINE)
rough_exp2 = _define_power(1.0, _ROUGH)  # for what is rounded to bfloat16

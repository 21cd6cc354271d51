"""The inner loop of every matrix product: a few rows by a few vectors, summed in registers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sluiceway.kernels.cpu.jit import emit_address, emit_call, emit_named_call, inline, intrinsic
from sluiceway.kernels.cpu.simd import FLOATS, INTS, Vector, emit_multiply_add, emit_splat, emit_widened
from sluiceway.kernels.cpu.target import HAS_BFLOAT16_DOT, LANES

Fetch = Callable[[Any, int, int], Vector]

_FLOAT = ir.FloatType()
_ROWS_PER_POINTER = 6  # with their distances from it, these fit x86's registers


def tile_product(max_rows: int, vector_count: int) -> Callable[[Fetch], Callable[..., Any]]:
    """Turns `fetch(right, step, index)`, which reads one vector of the right-hand matrix, into

        product(rows, depth, left, right, out, resume)

    For 1 to `max_rows` rows, that sets `out[row, vector index]` to the sum of `left[row, step] * fetch(right, step,
    index)` over `depth` steps, starting from zero or, with `resume`, from what `out` holds. `left` and `out` are
    each (array, offset, row stride).

    Where `right` starts with an array of int32, its elements and those of `left` are pairs of bfloat16, and a step
    adds both products.

    Each row count has its own loop. In all of them an element is one chain of multiply-adds in step order,
    which is why it does not depend on the rows around it.
    """
    return lambda fetch: _define_product(max_rows, vector_count, inline(fetch))


def _define_product(max_rows: int, vector_count: int, fetch: Fetch) -> Callable[..., Any]:
    def define(_: Any, rows: Any, depth: Any, left: Any, right: Any, out: Any, resume: Any) -> Any:
        return types.void(types.intp, types.intp, left, right, out, types.boolean), _by_row_count(max_rows, emit)

    def emit(context: Any, builder: Any, signature: Any, count: int, args: Any) -> None:
        _, depth, left, right, out, resume = args
        _, _, left_kind, right_kind, out_kind, _ = signature.args
        whole, left_stride = depth.type, builder.extract_value(left, 2)
        distances = [builder.mul(left_stride, whole(row)) for row in range(_ROWS_PER_POINTER)]

        def address(kind: Any, matrix: Any, row: int, column: Any, pointee: Any) -> Any:
            array, offset, stride = cgutils.unpack_tuple(builder, matrix)
            at = builder.add(builder.add(offset, builder.mul(stride, whole(row))), column)
            return emit_address(context, builder, kind[0], array, at, pointee)

        cells = [(row, index) for row in range(count) for index in range(vector_count)]
        homes = {(row, index): address(out_kind, out, row, whole(index * LANES), FLOATS) for row, index in cells}
        sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
        with builder.if_then(resume):
            for cell in cells:
                builder.store(builder.load(homes[cell], align=4), sums[cell])
        with cgutils.for_range(builder, depth) as loop:
            kinds = right_kind, types.intp, types.intp
            vectors = [
                emit_call(context, builder, fetch, kinds, (right, loop.index, whole(index)))
                for index in range(vector_count)
            ]
            firsts = range(0, count, _ROWS_PER_POINTER)
            pointers = [_emit_opaque(builder, address(left_kind, left, row, loop.index, _FLOAT)) for row in firsts]
            for emit_step in _PAIR_STEPS if right_kind[0].dtype == types.int32 else [emit_multiply_add]:
                for row in range(count):
                    pointer, distance = pointers[row // _ROWS_PER_POINTER], distances[row % _ROWS_PER_POINTER]
                    factor = emit_splat(builder, builder.load(builder.gep(pointer, [distance])))
                    for index, vector in enumerate(vectors):
                        total = sums[row, index]
                        builder.store(emit_step(builder, factor, vector, builder.load(total)), total)
            loop_end = builder.block
        forbid_unrolling(builder.module, loop_end.terminator)
        for cell in cells:
            builder.store(builder.load(sums[cell]), homes[cell], align=4)

    return intrinsic(define)


def _by_row_count(max_rows: int, emit_tile: Callable[[Any, Any, Any, int, Any], None]) -> Callable[..., None]:
    """Emits a tile for each value of an intrinsic's first argument."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind, rows = ir.FunctionType(ir.VoidType(), [each.type for each in args]), args[0]
        for count in range(1, max_rows + 1):
            function = ir.Function(builder.module, kind, builder.module.get_unique_name(f"tile_of_{count}"))
            function.linkage = "internal"
            # A tall tile needs every register, so it stays a function of its own. A short one would feel the call.
            function.attributes.add("noinline" if count > _ROWS_PER_POINTER else "alwaysinline")
            inner = ir.IRBuilder(function.append_basic_block())
            emit_tile(context, inner, signature, count, function.args)
            inner.ret_void()
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
                builder.call(function, args)

    return emit


def _emit_opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, but LLVM cannot tell. It would otherwise work out every row's address anew in each step."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no such type of its own."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def emit_pair_dot(builder: Any, left: Any, right: Any, total: Any) -> Any:
    pairs = (builder.bitcast(each, ir.VectorType(_BFloat(), 2 * LANES)) for each in (right, left))
    return emit_named_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


def _emit_half_of_pair(half: int, builder: Any, left: Any, right: Any, total: Any) -> Any:
    factors = (emit_widened(builder, builder.bitcast(each, INTS))[half] for each in (left, right))
    return emit_multiply_add(builder, *factors, total)


_PAIR_STEPS: list[Callable[..., Any]] = (
    [emit_pair_dot] if HAS_BFLOAT16_DOT else [partial(_emit_half_of_pair, half) for half in (0, 1)]
)


def forbid_unrolling(module: Any, back_edge: Any) -> None:
    """A tile already fills the registers. Unrolled, some row counts spill their sums and run at half speed."""
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop_id = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop_id.operands = (loop_id, hint)  # LLVM wants a loop's node to name itself first
    back_edge.set_metadata("llvm.loop", loop_id)

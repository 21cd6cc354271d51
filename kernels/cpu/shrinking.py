"""bfloat16 weights in 12 bits, with nothing lost. A few rows are bound by reading the weights, so they gain as much.

Each output's weights are divided by the power of two that puts the largest between 1 and 2. Nearly all then share the
upper four bits of their exponents, which are left out. The few below `_SMALLEST` are strays: they are stored as that,
and listed with their true values.

A panel is 64-bit words: a step for each input, with three bytes for each lane's two weights; each output's scale;
the count of strays; and the strays, each with its place in the low half and its value in the high half.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from sluiceway.kernels.cpu.jit import Floats, element, emit_address, inline, intrinsic, kernel, set_element
from sluiceway.kernels.cpu.simd import FLOATS, INT, half_of_pairs, load, store, vector
from sluiceway.kernels.cpu.target import LANES, SHRINKS_WEIGHTS

STORED_AS = np.uint64
STEP_WORDS = 3 * LANES // 8

_COLUMNS = 2 * LANES
_SMALLEST = 2.0**-15
_SIZE, _EXPONENT, _RANGE = 0x7FFF, 0x7F80, 15 << 7  # in a bfloat16's bits; the last is from _SMALLEST up to 1
_LOWEST_SCALE, _HIGHEST_SCALE = 127 - 100 << 7, 127 + 16 << 7  # between these, every weight divides exactly
_KEPT, _LEFT_OUT = 0x87FF - 0x10000, 0x3800  # as 16-bit integers
_INPUTS_PER_STRAY = 8  # in a panel, at least. With more strays, the arithmetic would lose what the reading gains.

Panels = NDArray[np.uint64]
Bits = NDArray[np.uint16]


def panel_size(*weights: torch.Tensor) -> int | None:
    """For these layers side by side. None if they are better left as they are."""
    if not SHRINKS_WEIGHTS or any(weight.dtype != torch.bfloat16 for weight in weights):
        return None
    (outputs, inputs), columns = weights[0].shape, _COLUMNS // len(weights)
    counts = np.zeros(-(-outputs // columns), np.int64)
    for weight in weights:
        _count_strays(_bits(weight), columns, counts)
    most = int(counts.max())
    return inputs * STEP_WORDS + LANES + 1 + most if most * _INPUTS_PER_STRAY < inputs else None


def fill(panels: Panels, weights: torch.Tensor) -> None:
    """`weights` is [panels, two vectors of outputs, inputs], and `panels` comes in as zeros."""
    _fill(panels.view(np.uint8), panels.view(np.uint32), _bits(weights))


def _bits(weights: torch.Tensor) -> Bits:
    return weights.detach().contiguous().view(torch.uint16).numpy()


@inline
def _largest(weights: Bits) -> int:
    largest = np.uint16(0)
    for feature in range(len(weights)):
        largest = max(largest, np.uint16(element(weights, feature) & _SIZE))
    return int(np.int64(largest))


@kernel
def _count_strays(weights: Bits, columns: int, counts: NDArray[np.int64]) -> None:
    """An output that cannot be scaled counts as nothing but strays. One that is all zeros has the scale zero."""
    for output in range(len(weights)):
        row, strays = weights[output], 0
        largest = _largest(row)
        scale = largest & _EXPONENT
        for feature in range(len(row)):
            strays += element(row, feature) & _SIZE < scale - _RANGE
        counts[output // columns] += strays if not largest or _LOWEST_SCALE <= scale <= _HIGHEST_SCALE else len(row)


@inline
def _widened(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@kernel
def _fill(octets: NDArray[np.uint8], halves: NDArray[np.uint32], weights: Bits) -> None:
    """`octets` and `halves` are the panels, by bytes and by halves of words."""
    scales_at = 2 * weights.shape[2] * STEP_WORDS
    for panel in range(len(weights)):
        steps, strays = octets[panel], 0
        for column in range(_COLUMNS):
            row, (index, lane) = weights[panel, column], divmod(column, LANES)
            scale = _largest(row) & _EXPONENT
            halves[panel, scales_at + column] = scale << 16
            for feature in range(len(row) if scale else 0):
                bits, at = np.int64(element(row, feature)), 3 * (feature * LANES + lane) + index
                size = (bits & _SIZE) - (scale - _RANGE)
                if size >= 0:
                    code = (bits >> 4 & 0x800 | size) << 4 * index
                    set_element(steps, at, element(steps, at) | code & 0xFF)
                    set_element(steps, at + 1, element(steps, at + 1) | code >> 8)
                else:
                    strays += 1
                    home = halves[panel, scales_at + _COLUMNS + 2 * strays :]
                    home[0] = feature * _COLUMNS + column
                    home[1] = np.float32(_widened(bits) / _widened(scale)).view(np.uint32)
        halves[panel, scales_at + _COLUMNS] = strays


@intrinsic
def read_step(_: Any, panels: Any, offset: Any) -> Any:
    """As pairs of bfloat16. It loads a whole vector, for which the scales leave room."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        octets, halves = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), _COLUMNS)
        stored = builder.load(emit_address(context, builder, panels, args[0], args[1], octets), align=8)
        places = ir.VectorType(INT, 4 * LANES)([3 * lane + byte for lane in range(LANES) for byte in (0, 1, 1, 2)])
        spread = builder.bitcast(builder.shuffle_vector(stored, stored, places), halves)
        codes = builder.ashr(builder.shl(spread, halves([4, 0] * LANES)), halves([4] * _COLUMNS))
        kept = builder.and_(codes, halves([_KEPT] * _COLUMNS))
        return builder.bitcast(builder.or_(kept, halves([_LEFT_OUT] * _COLUMNS)), FLOATS)

    return vector(panels, types.intp), emit


@inline
def _stray(panels: Panels, end: int, index: int) -> tuple[int, int, np.float32]:
    word = np.int64(element(panels, end + LANES + 1 + index))
    feature, column = divmod(int(word & 0xFFFFFFFF), _COLUMNS)
    return feature, column, np.int32(word >> 32).view(np.float32)


@inline
def finish(panels: Panels, panel: int, x: Floats, top: int, rows: int, sums: Floats) -> None:
    """Takes sums over the panel's steps to those over its weights."""
    inputs = x.shape[1]
    end = panel * panels.shape[1] + inputs * STEP_WORDS
    for index in range(np.int64(element(panels, end + LANES))):
        feature, column, value = _stray(panels, end, index)
        for row in range(rows):
            at, lack = row * _COLUMNS + column, value - np.float32(_SMALLEST)
            set_element(sums, at, element(sums, at) + element(x, (top + row) * inputs + feature) * lack)
    for at in range(0, rows * _COLUMNS, LANES):
        store(sums, at, load(sums, at) * load(panels, end + at % _COLUMNS // 2))


@inline
def read_row(panels: Panels, row: int, scale: float, y: Floats, scratch: Floats) -> None:
    panel, column = divmod(row, _COLUMNS)
    (index, lane), start = divmod(column, LANES), panel * panels.shape[1]
    end = start + len(y) * STEP_WORDS
    for feature in range(len(y)):
        store(scratch, 0, half_of_pairs(read_step(panels, start + feature * STEP_WORDS), index))
        y[feature] = scratch[lane]
    for number in range(np.int64(element(panels, end + LANES))):
        feature, its_column, value = _stray(panels, end, number)
        if its_column == column:
            y[feature] = value
    store(scratch, 0, load(panels, end + index * LANES // 2))
    for feature in range(len(y)):
        y[feature] = y[feature] * scratch[lane] * scale

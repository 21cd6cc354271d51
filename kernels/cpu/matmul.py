"""Linear layers and embeddings, over weights packed into panels of TILE_COLUMNS outputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluiceway.kernels.backend import Indices
from sluiceway.kernels.cpu import quantization, shrinking
from sluiceway.kernels.cpu.activations import NONE, activate
from sluiceway.kernels.cpu.integers import STORED_AS, integer_tile
from sluiceway.kernels.cpu.jit import Floats, by_element_type, divide_up, inline, kernel
from sluiceway.kernels.cpu.packing import TILE_COLUMNS
from sluiceway.kernels.cpu.shrinking import STEP_WORDS
from sluiceway.kernels.cpu.simd import Vector, half_of_pairs, load, load_weights, prefetch, store, store_up_to
from sluiceway.kernels.cpu.target import CACHE_LINE_BYTES, INTEGER_TILE_ROWS, LANES, LINEAR_TILE
from sluiceway.kernels.cpu.team import Board, in_parallel
from sluiceway.kernels.cpu.tile import tile_product

TILE_ROWS = LINEAR_TILE[0]

# A shrunk panel that this many tiles will read is first restored to bfloat16, after the sums in the scratch.
_TILES_TO_RESTORE, _MOST_RESTORED_INPUTS, _RESTORED = 5, 2048, TILE_ROWS * TILE_COLUMNS
SCRATCH_FLOATS = max(_RESTORED + _MOST_RESTORED_INPUTS * LANES, quantization.SCRATCH_FLOATS)

_GATED_COLUMNS = TILE_COLUMNS // 2
_BAND_FLOATS = 96 * 1024  # a band of input rows stays in the level 2 cache while the panels stream past
_MIN_BAND_ROWS = 48
_PREFETCH_BYTES = 8192


@inline
def _run_and_line(panels: NDArray[Any]) -> tuple[int, int]:
    """The elements in a run and in a cache line. An array's shape and item size are not constants; its type is."""
    if isinstance(panels[0, 0, 0], np.uint32):
        return TILE_COLUMNS // 2, CACHE_LINE_BYTES // 4
    return TILE_COLUMNS, CACHE_LINE_BYTES // (2 if isinstance(panels[0, 0, 0], np.uint16) else 4)


@inline
def _lead(panels: NDArray[Any], tile: int, tiles: int) -> int:
    """In bytes. Each tile fetches its share of the next panel, so memory is busy for as long as the arithmetic is."""
    return _PREFETCH_BYTES if tiles == 1 else int(panels.strides[0] * (tiles + tile) // tiles)


@tile_product(*LINEAR_TILE)
def _weight_tile(source: Any, step: int, index: int) -> Vector:
    panels, start, ahead, ahead_per_step = source
    run, line = _run_and_line(panels)
    if index * line < run:
        prefetch(panels, ahead + step * ahead_per_step + index * line)
    return load_weights(panels, start + step * run, index)


@inline
def _float_product(
    panels: NDArray[Any], panel: int, x: Floats, top: int, rows: int, tile: int, tiles: int, sums: Floats
) -> None:
    _, inputs, run = panels.shape
    start = panel * inputs * run
    source = panels, start, start + _lead(panels, tile, tiles) // panels.itemsize, divide_up(run, tiles)
    _weight_tile(rows, inputs, (x, top * inputs, inputs), source, (sums, 0, TILE_COLUMNS), False)


@inline
def _integer_product(
    panels: NDArray[Any], panel: int, x: NDArray[np.int32], top: int, rows: int, tile: int, tiles: int, sums: Floats
) -> None:
    integer_tile(rows, x, top, panels, panel, _lead(panels, tile, tiles), tiles, sums)


@tile_product(*LINEAR_TILE)
def _shrunk_tile(source: Any, step: int, index: int) -> Vector:
    panels, start, ahead, ahead_per_step = source
    if index == 0:
        prefetch(panels, ahead + step * ahead_per_step)
    return half_of_pairs(shrinking.read_step(panels, start + step * STEP_WORDS), index)


@tile_product(*LINEAR_TILE)
def _restored_tile(source: Any, step: int, index: int) -> Vector:
    panels, scratch, ahead, ahead_per_step = source
    if index == 0:
        prefetch(panels, ahead + step * ahead_per_step)
    return half_of_pairs(load(scratch, _RESTORED + step * LANES), index)


@inline
def _shrunk_product(
    panels: NDArray[Any], panel: int, x: Floats, top: int, rows: int, tile: int, tiles: int, sums: Floats
) -> None:
    inputs, start = x.shape[1], panel * panels.shape[1]
    ahead, ahead_per_step = start + _lead(panels, tile, tiles) // panels.itemsize, divide_up(STEP_WORDS, tiles)
    left, out = (x, top * inputs, inputs), (sums, 0, TILE_COLUMNS)
    if tiles < _TILES_TO_RESTORE or inputs > _MOST_RESTORED_INPUTS:
        _shrunk_tile(rows, inputs, left, (panels, start, ahead, ahead_per_step), out, False)
    else:
        for step in range(inputs if tile == 0 else 0):
            store(sums, _RESTORED + step * LANES, shrinking.read_step(panels, start + step * STEP_WORDS))
        _restored_tile(rows, inputs, left, (panels, sums, ahead, ahead_per_step), out, False)
    shrinking.finish(panels, panel, x, top, rows, sums)


_product = by_element_type(
    dict.fromkeys(STORED_AS.values(), _integer_product) | {shrinking.STORED_AS: _shrunk_product}, _float_product
)


@inline
def multiply_band(
    x: NDArray[Any],
    first: int,
    rows: int,
    panels: NDArray[Any],
    panel: int,
    bias: Floats,
    activation: int,
    is_gated: bool,
    y: Floats,
    sums: Floats,
) -> None:
    """One band of rows by one panel. For quantised panels, `x` is as `round_rows` leaves it."""
    tiles, outputs = divide_up(rows, TILE_ROWS if x.ndim == 2 else INTEGER_TILE_ROWS), y.shape[1]
    columns = _GATED_COLUMNS if is_gated else TILE_COLUMNS

    for tile in range(tiles):
        top, bottom = first + rows * tile // tiles, first + rows * (tile + 1) // tiles
        _product((panels, panel, x, top, bottom - top, tile, tiles, sums))

        for row in range(top, bottom):
            for column in range(0, columns, LANES):
                at, bias_at = (row - top) * TILE_COLUMNS + column, panel * TILE_COLUMNS + column
                value = load(sums, at) + load(bias, bias_at)
                if activation != NONE:
                    value = activate(value, activation)
                if is_gated:
                    value = value * (load(sums, at + columns) + load(bias, bias_at + columns))
                output = panel * columns + column
                store_up_to(y, row * outputs + output, outputs - output, value)


@inline
def rows_in_band(rows: int, x: NDArray[Any]) -> int:
    row_words = x.shape[1] if x.ndim == 2 else x.shape[0] * x.shape[-1]
    bands = divide_up(rows, max(_BAND_FLOATS // row_words, _MIN_BAND_ROWS))
    return divide_up(rows, bands * TILE_ROWS) * TILE_ROWS


@in_parallel
def _multiply_panel(task: int, thread: int, arguments: Any) -> None:
    x, panels, bias, activation, is_gated, y, scratch, band_rows = arguments
    band, panel = divmod(task, len(panels))
    first = band * band_rows
    rows = min(band_rows, len(y) - first)
    multiply_band(x, first, rows, panels, panel, bias, activation, is_gated, y, scratch[thread])


@kernel
def multiply(
    board: Board,
    x: NDArray[Any],
    panels: NDArray[Any],
    bias: Floats,
    activation: int,
    is_gated: bool,
    y: Floats,
    scratch: Floats,
) -> None:
    rows = len(y)
    if rows:
        band_rows = rows_in_band(rows, x)
        tasks = divide_up(rows, band_rows) * len(panels)
        _multiply_panel(board, tasks, (x, panels, bias, activation, is_gated, y, scratch, band_rows))


@inline
def _read_exact_row(panels: NDArray[Any], row: int, scale: float, y: Floats, scratch: Floats) -> None:
    _, inputs, run = panels.shape
    panel, column = divmod(row, TILE_COLUMNS)
    index, lane = divmod(column, LANES)
    for feature in range(inputs):
        store(scratch, 0, load_weights(panels, (panel * inputs + feature) * run, index))
        y[feature] = scratch[lane] * scale


_read_row = by_element_type(
    {STORED_AS[8]: quantization.read_row, shrinking.STORED_AS: shrinking.read_row}, _read_exact_row
)


@in_parallel
def _look_up_row(row: int, thread: int, arguments: Any) -> None:
    panels, token_ids, scale, y, scratch = arguments
    _read_row((panels, token_ids[row], scale, y[row], scratch[thread]))


@kernel
def look_up(board: Board, panels: NDArray[Any], token_ids: Indices, scale: float, y: Floats, scratch: Floats) -> None:
    _look_up_row(board, len(token_ids), (panels, token_ids, scale, y, scratch))

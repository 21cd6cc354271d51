"""Causal attention over cache blocks, read in place.

A task is one key head and a band of consecutive rows. It walks the context in spans, with a running softmax. Spans
start at fixed positions, so a row meets the same ones in the same order whichever rows it shares a task with.
A quantised model's cache is bfloat16, two to a word, and its queries and weights are rounded to match.
Scores are kept times log2(e), so that a weight is a power of two.
A page is one head's part of a block. A row's reach is how many tokens lie from a span's start up to and including it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluiceway.kernels.backend import BLOCK_TOKENS, Heads, Indices
from sluiceway.kernels.cpu import memory
from sluiceway.kernels.cpu.activations import capped
from sluiceway.kernels.cpu.jit import Floats, divide_up, element, inline, kernel
from sluiceway.kernels.cpu.simd import (
    LOG2_E,
    Vector,
    exp2,
    keep_first,
    load,
    load_up_to,
    max_lanes,
    prefetch,
    rough_exp2,
    splat,
    store,
    store_bfloat16,
    store_up_to,
    sum_lanes,
    where_greater,
)
from sluiceway.kernels.cpu.target import ATTENTION_TILE, CACHE_LINE_BYTES, LANES
from sluiceway.kernels.cpu.team import Board, in_parallel
from sluiceway.kernels.cpu.tile import tile_product

_TILE_ROWS, _TILE_COLUMNS = ATTENTION_TILE[0], ATTENTION_TILE[1] * LANES

NO_WINDOW = 1 << 30

_SPAN_TOKENS = 128
_SPAN_BLOCKS = _SPAN_TOKENS // BLOCK_TOKENS
_MAX_BAND_ROWS = 48
_TASKS_PER_THREAD = 3

# A query's notes: its scores for this span; its highest score, how far the one before lies below that, and its total
# weight so far (a vector each); the query itself; and its weighted sum of values.
_HIGHEST = _SPAN_TOKENS
_FALL = _HIGHEST + LANES
_TOTAL = _FALL + LANES
_QUERY = _TOTAL + LANES


@dataclass(frozen=True)
class Cache:
    heads: Heads
    # A word of int32 pairs two neighbouring features of a key, or one feature of two neighbouring tokens' values.
    keys: NDArray[Any]  # [blocks, heads, width, tokens]: a vector holds one feature of many tokens
    values: NDArray[Any]  # [blocks, heads, tokens, width], flat, with room for a tile that overhangs the last token

    @staticmethod
    def allocate(blocks: int, heads: Heads, in_pairs: bool) -> "Cache":
        depth, dtype = (heads.width // 2, np.int32) if in_pairs else (heads.width, np.float32)
        keys = memory.growing_zeros((blocks, heads.key_value, depth, BLOCK_TOKENS)).view(dtype)
        return Cache(heads, keys, memory.growing_zeros((keys.size + _TILE_COLUMNS,)).view(dtype))

    def copy_block(self, source: int, target: int) -> None:
        self.keys[target], size = self.keys[source], self.keys[source].size
        self.values[target * size : (target + 1) * size] = self.values[source * size : (source + 1) * size]

    @cached_property
    def for_writing(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Values by halves of words, since two threads may write the two tokens of a pair."""
        return self.keys, self.values.view(np.uint16) if self.keys.dtype == np.int32 else self.values


@inline
def per_word(keys: NDArray[Any]) -> int:
    """A constant of the compiled kernel."""
    return 2 if isinstance(element(keys, 0), np.int32) else 1


def allocate_scratch(threads: int, heads: Heads) -> tuple[Floats, Indices]:
    """Each thread's notes on a band's queries, and its counts: where two spans' pages lie and each query's reach."""
    queries = _MAX_BAND_ROWS * heads.query // heads.key_value
    padded_width = heads.width + -heads.width % _TILE_COLUMNS
    notes = memory.per_thread(threads, (queries, _QUERY + 2 * padded_width))
    return notes, memory.per_thread(threads, (2 * _SPAN_BLOCKS + queries,), np.int64)


@tile_product(*ATTENTION_TILE)
def _score_tile(source: Any, feature: int, index: int) -> Vector:
    keys, values, pages, is_cold = source
    block, token = divmod(index * LANES, BLOCK_TOKENS)
    at = pages[block] + feature * BLOCK_TOKENS + token
    if is_cold and token == 0:
        prefetch(values, at)  # a page of values has the same offset as its keys
    return load(keys, at)


@tile_product(*ATTENTION_TILE)
def _value_tile(source: Any, step: int, index: int) -> Vector:
    keys, values, pages, width, column, is_cold = source
    steps = BLOCK_TOKENS // per_word(keys)
    block, within = step // steps, step % steps * width + column + index * LANES
    if is_cold and index * LANES % (CACHE_LINE_BYTES // 4) == 0:
        prefetch(keys, element(pages, _SPAN_BLOCKS + block) + within)
    return load(values, element(pages, block) + within)


@inline
def _sums_offset(notes: Floats) -> int:
    return int(notes.shape[1] + _QUERY) // 2


@inline
def _store_factors(note: Floats, start: int, index: int, value: Vector, keys: NDArray[Any]) -> None:
    """In the form that multiplies this cache."""
    if per_word(keys) == 2:
        store_bfloat16(note, start + index // 2, value)
    else:
        store(note, start + index, value)


@inline
def _exp2(x: Vector, keys: NDArray[Any]) -> Vector:
    return rough_exp2(x) if per_word(keys) == 2 else exp2(x)


@inline
def _find_highest(note: Floats, hidden: int, visible: int, tokens: int, cap: float) -> None:
    """Hides a query's scores outside `hidden:visible`, and notes its highest so far and by how much that rose."""
    before = highest = load(note, _HIGHEST)
    if cap:
        for token in range(0, visible, LANES):
            store(note, token, capped(load(note, token), cap))
    for token in range(0, hidden, LANES):
        store(note, token, keep_first(hidden - token, splat(-np.inf), load(note, token)))
    for token in range(visible // LANES * LANES, tokens, LANES):
        store(note, token, keep_first(visible - token, load(note, token), splat(-np.inf)))
    for token in range(0, tokens, LANES):
        score = load(note, token)
        highest = where_greater(score, highest, score, highest)
    highest = splat(max_lanes(highest))
    store(note, _HIGHEST, highest)
    store(note, _FALL, before - highest)


@inline
def _weigh_scores(note: Floats, tokens: int, sums: int, keys: NDArray[Any]) -> None:
    """Turns a query's scores into weights, and rescales what came before."""
    highest, fade = load(note, _HIGHEST), _exp2(load(note, _FALL), keys)
    total = splat(0.0)
    for token in range(0, tokens, LANES):
        weight = _exp2(load(note, token) - highest, keys)
        _store_factors(note, 0, token, weight, keys)
        total = total + weight
    store(note, _TOTAL, load(note, _TOTAL) * fade + total)
    for column in range(sums, sums + keys.shape[2] * per_word(keys), LANES):
        store(note, column, load(note, column) * fade)


@inline
def _end_of_run(
    row: int, stop: int, span: int, window: int, positions: Indices, sequences: Indices, tables: Indices
) -> int:
    """The end of the rows that read the same blocks as `row` in this span: its own sequence's, or a shared prefix."""
    for other in range(row + 1, stop):
        mine, theirs = sequences[other - 1], sequences[other]
        if mine != theirs:
            one, two = positions[other - 1], positions[other]
            if min(one, two) < span + _SPAN_TOKENS - 1 or max(one, two) - window >= span:
                return other
            for block in range(span // BLOCK_TOKENS, span // BLOCK_TOKENS + _SPAN_BLOCKS):
                if tables[mine, block] != tables[theirs, block]:
                    return other
    return stop


@inline
def _find_pages(pages: Indices, keys: Floats, head: int, table: Indices, span: int, oldest: int, newest: int) -> None:
    """Where each page of a span starts. Outside the positions that are seen, the nearest page is repeated."""
    _, key_heads, width, _ = keys.shape
    for index in range(_SPAN_BLOCKS):
        block = table[min(max(span + index * BLOCK_TOKENS, oldest), newest) // BLOCK_TOKENS]
        pages[index] = (block * key_heads + head) * width * BLOCK_TOKENS


@inline
def _attend_tile(
    notes: Floats,
    reaches: Indices,
    window: int,
    cap: float,
    keys: Floats,
    values: Floats,
    pages: Indices,
    is_cold: bool,
) -> None:
    """Adds one span to the notes of a few queries. Where their view of it starts and ends never falls.

    `pages` lists this span's pages, then the next one's. The first tile to use a span waits on memory, so it fetches
    the values while it reads the keys, and the next keys while it reads the values.
    """
    (queries, stride), depth, sums, packed = notes.shape, keys.shape[2], _sums_offset(notes), per_word(keys)
    tokens = min(reaches[queries - 1], _SPAN_TOKENS)
    skipped = min(max(reaches[0] - window, 0), _SPAN_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS
    for token in range(skipped // _TILE_COLUMNS * _TILE_COLUMNS, tokens, _TILE_COLUMNS):
        ours = pages[token // BLOCK_TOKENS :]
        key_source = keys, values, (ours[0], ours[1], ours[2], ours[3]), is_cold  # a tuple stays in registers
        _score_tile(queries, depth, (notes, _QUERY, stride), key_source, (notes, token, stride), False)
    # Two passes, so that one query's chain of latencies overlaps the next one's. For a whole span their loops unroll.
    if reaches[0] >= _SPAN_TOKENS and reaches[queries - 1] <= window and not cap:
        for query in range(queries):
            _find_highest(notes[query], 0, _SPAN_TOKENS, _SPAN_TOKENS, 0.0)
        for query in range(queries):
            _weigh_scores(notes[query], _SPAN_TOKENS, sums, keys)
    else:
        for query in range(queries):
            hidden, visible = min(reaches[query] - window, _SPAN_TOKENS), min(reaches[query], _SPAN_TOKENS)
            _find_highest(notes[query], hidden, visible, tokens, cap)
        for query in range(queries):
            _weigh_scores(notes[query], tokens, sums, keys)
    for column in range(0, depth * packed, _TILE_COLUMNS):
        value_source = keys, values, pages[skipped // BLOCK_TOKENS :], depth * packed, column, is_cold
        weights, out = (notes, skipped // packed, stride), (notes, sums + column, stride)
        _value_tile(queries, divide_up(tokens - skipped, packed), weights, value_source, out, True)


@in_parallel
def _attend_band(task: int, thread: int, arguments: Any) -> None:
    qkv, positions, sequences, tables, keys, values, scale, window, cap, y, all_notes, counts, band_rows = arguments
    key_heads, width = keys.shape[1], keys.shape[2] * per_word(keys)
    group = y.shape[1] // (key_heads * width)
    head, band = divmod(task, divide_up(len(y), band_rows))
    first, stop = band * band_rows, min((band + 1) * band_rows, len(y))
    notes, pages, reaches = all_notes[thread], counts[thread, : 2 * _SPAN_BLOCKS], counts[thread, 2 * _SPAN_BLOCKS :]
    sums = _sums_offset(notes)

    oldest, newest = positions[first], 0
    for row in range(first, stop):
        oldest, newest = min(oldest, max(positions[row] + 1 - window, 0)), max(newest, positions[row])
        for member in range(group):
            note, start = notes[(row - first) * group + member], (head * group + member) * width
            store(note, _HIGHEST, splat(-np.inf))
            store(note, _TOTAL, splat(0.0))
            for column in range(0, width, LANES):
                features = load_up_to(qkv[row], start + column, width - column) * splat(scale)
                _store_factors(note, _QUERY, column, features, keys)
                store(note, sums + column, splat(0.0))

    for span in range(oldest // _SPAN_TOKENS * _SPAN_TOKENS, newest + 1, _SPAN_TOKENS):
        row = first
        while row < stop:
            if not span <= positions[row] < span + _SPAN_TOKENS - 1 + window:
                row += 1
                continue
            end = _end_of_run(row, stop, span, window, positions, sequences, tables)
            next_row, next_span = (end, span) if end < stop else (first, span + _SPAN_TOKENS)
            table, next_table = tables[sequences[end - 1]], tables[sequences[next_row]]
            _find_pages(pages[:_SPAN_BLOCKS], keys, head, table, span, positions[row] + 1 - window, positions[end - 1])
            _find_pages(pages[_SPAN_BLOCKS:], keys, head, next_table, next_span, next_span, positions[next_row])
            for other in range(end - row):
                for member in range(group):
                    reaches[other * group + member] = positions[row + other] + 1 - span
            run = notes[(row - first) * group : (end - first) * group]
            # Two calls, so that neither's inner loops test whether they are cold.
            _attend_tile(run[:_TILE_ROWS], reaches, window, cap, keys, values, pages, True)
            for query in range(_TILE_ROWS, len(run), _TILE_ROWS):
                _attend_tile(run[query : query + _TILE_ROWS], reaches[query:], window, cap, keys, values, pages, False)
            row = end

    for row in range(first, stop):
        for member in range(group):
            note, start = notes[(row - first) * group + member], (head * group + member) * width
            total = splat(sum_lanes(load(note, _TOTAL)))
            for column in range(0, width, LANES):
                store_up_to(y[row], start + column, width - column, load(note, sums + column) / total)


@kernel
def attend(
    board: Board,
    qkv: Floats,
    positions: Indices,
    sequences: Indices,
    tables: Indices,
    keys: Floats,
    values: Floats,
    scale: float,
    window: int,
    cap: float,
    y: Floats,
    notes: Floats,
    counts: Indices,
) -> None:
    """A `cap` of zero is none."""
    rows, key_heads, threads = len(y), keys.shape[1], len(notes)
    band_rows = max(1, min(rows * key_heads // (threads * _TASKS_PER_THREAD), _MAX_BAND_ROWS))
    scale, cap = scale * LOG2_E, cap * LOG2_E
    arguments = qkv, positions, sequences, tables, keys, values, scale, window, cap, y, notes, counts, band_rows
    _attend_band(board, key_heads * divide_up(rows, band_rows), arguments)

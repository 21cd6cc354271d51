"""Routed experts. A step's picks are sorted by expert, so that each expert's weights are read once for all its rows.

A pick is one of a row's chosen experts, and its place is where it lies in that order.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sluiceway.kernels.backend import ExpertWeights, Indices, Routing
from sluiceway.kernels.cpu import matmul, packing
from sluiceway.kernels.cpu.jit import Floats, inline, kernel
from sluiceway.kernels.cpu.memory import Arena
from sluiceway.kernels.cpu.packing import Matrix
from sluiceway.kernels.cpu.simd import load_up_to, multiply_add, splat, store_up_to
from sluiceway.kernels.cpu.target import LANES
from sluiceway.kernels.cpu.team import Board, in_parallel


@dataclass(frozen=True)
class Experts:
    """In each matrix, one expert's panels follow another's, and the rest describes any one of them."""

    routing: Routing
    gate_up: Matrix
    down: Matrix


def pack(arena: Arena, bits: int | None, routing: Routing, experts: Iterable[ExpertWeights]) -> Experts:
    rest = iter(experts)
    first = next(rest)
    gate_up = packing.allocate(arena, bits, first.gate, first.up, copies=routing.experts)
    down = packing.allocate(arena, bits, first.down, copies=routing.experts)
    homes = zip(np.split(gate_up.panels, routing.experts), np.split(down.panels, routing.experts), strict=True)
    for expert, (gate_up_panels, down_panels) in zip(chain([first], rest), homes, strict=True):
        packing.fill(gate_up_panels, expert.gate, expert.up)
        packing.fill(down_panels, expert.down)
    return Experts(routing, gate_up, down)


@inline
def _choose(logits: Floats, picks: Indices) -> None:
    """The highest logits' experts, highest first. They are distinct even if the logits are NaN."""
    last = len(picks) - 1
    for expert in range(len(logits)):
        rank = min(expert, last + 1)
        while rank and logits[expert] > logits[picks[rank - 1]]:
            if rank <= last:
                picks[rank] = picks[rank - 1]
            rank -= 1
        if rank <= last:
            picks[rank] = expert


@kernel
def route(
    logits: Floats, renormalises: bool, shares: Floats, places: Indices, sources: Indices, starts: Indices
) -> None:
    """Gives each pick its share and place, and each place its row. Expert e has places `starts[e]:starts[e + 1]`.

    `starts` must come in as zeros.
    """
    (rows, experts), chosen = logits.shape, places.shape[1]
    for row in range(rows):
        picks = places[row]
        _choose(logits[row], picks)
        highest, total = logits[row, picks[0]], 0.0
        for index in range(chosen if renormalises else experts):
            total += np.exp(logits[row, picks[index] if renormalises else index] - highest)
        for rank in range(chosen):
            shares[row, rank] = np.exp(logits[row, picks[rank]] - highest) / total
            starts[picks[rank]] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    for row in range(rows):
        for rank in range(chosen):
            expert = places[row, rank]
            starts[expert] -= 1
            places[row, rank], sources[starts[expert]] = starts[expert], row


@in_parallel
def _multiply_panel(task: int, thread: int, arguments: Any) -> None:
    """One band of an expert's rows by one of its panels."""
    x, panels, bias, activation, is_gated, y, scratch, bands = arguments
    band, panel = divmod(task, len(bias))
    expert, first, stop = bands[band, 0], bands[band, 1], bands[band, 2]
    own_panels = panels[expert * len(bias) :]
    matmul.multiply_band(x, first, stop - first, own_panels, panel, bias, activation, is_gated, y, scratch[thread])


@kernel
def multiply(
    board: Board,
    x: NDArray[Any],
    starts: Indices,
    panels: NDArray[Any],
    bias: Floats,
    activation: int,
    is_gated: bool,
    y: Floats,
    scratch: Floats,
    bands: Indices,
) -> None:
    """Each place's row by its expert's matrix. `bands` is scratch, [places, 3]."""
    count = 0
    for expert in range(len(starts) - 1):
        start, stop = starts[expert], starts[expert + 1]
        if stop > start:
            band_rows = matmul.rows_in_band(stop - start, x)
            for first in range(start, stop, band_rows):
                bands[count, 0], bands[count, 1], bands[count, 2] = expert, first, min(first + band_rows, stop)
                count += 1
    _multiply_panel(board, count * len(bias), (x, panels, bias, activation, is_gated, y, scratch, bands))


@in_parallel
def _mix_row(row: int, thread: int, arguments: Any) -> None:
    outputs, shares, places, y = arguments
    width = y.shape[1]
    for column in range(0, width, LANES):
        total = splat(0.0)
        for rank in range(places.shape[1]):
            output = load_up_to(outputs, places[row, rank] * width + column, width - column)
            total = multiply_add(splat(shares[row, rank]), output, total)
        store_up_to(y, row * width + column, width - column, total)


@kernel
def mix(board: Board, outputs: Floats, shares: Floats, places: Indices, y: Floats) -> None:
    """Sums a row's picks in the order of their rank, which no other row can change."""
    _mix_row(board, len(y), (outputs, shares, places, y))

"""Steps, recorded once and then replayed without the Python between their kernels.

A recording is the team's jobs: for each, a function, a count of tasks and arguments that point into arrays. It keeps
those arrays, and a replay changes only what the step's inputs hold.
"""

import math
import sys
import weakref
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sluiceway.kernels.backend import Indices, OnProgress
from sluiceway.kernels.cpu import memory
from sluiceway.kernels.cpu.jit import Floats
from sluiceway.kernels.cpu.layout import Layout
from sluiceway.kernels.cpu.team import Team, replay

# Decoding comes back to each count of rows up to this. A larger step is recorded when it repeats, as full ones do.
USUAL_ROWS = 64
MOST_RECORDINGS = 96

# A backend's recordings run one at a time, so they share their memory: by size, the first, the second and so on.
SharedMemory = dict[tuple[int, int], NDArray[np.uint8]]


class Recording:
    result: Floats

    def __init__(
        self, team: Team, shared: SharedMemory, token_ids: Indices, layout: Layout, sampled_rows: Indices
    ) -> None:
        self.is_complete = True  # until an operation does something that is not one of the team's jobs
        self.most_blocks = self.most_positions = sys.maxsize
        self.bounds: list[tuple[Indices, int]] = []  # what these indices must stay below
        self._team = team
        self._parts: list[tuple[Indices, float | None]] = []  # jobs, and the progress to report after them
        self._shared, self._taken = shared, Counter[int]()
        self._spare: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        tables = self.empty(layout.block_tables.shape, np.int64)  # a long context makes them large
        tables[:] = layout.block_tables
        self.inputs = token_ids, replace(layout, block_tables=tables), sampled_rows

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Memory that lasts as long as the recording. Once an array is dropped, a later one takes its place."""
        count = math.prod(shape)
        size = 1 << (count * np.dtype(dtype).itemsize).bit_length()
        if not (spare := self._spare[size]):
            self._taken[size] += 1
            spare.append(self._shared.setdefault((size, self._taken[size]), memory.aligned((size,), np.uint8)))
        space = spare.pop()
        flat = np.frombuffer(space.data, dtype, count)  # every view of the result has this as its base
        weakref.finalize(flat, spare.append, space).atexit = False
        return flat.reshape(shape)

    def end_part(self, progress: float | None) -> None:
        self._parts.append((self._team.take_recorded(), progress))

    def take_inputs(self, token_ids: Indices, layout: Layout, sampled_rows: Indices) -> bool:
        """Whether they pass the checks that the recorded operations made."""
        for ours, theirs in zip(_arrays(*self.inputs), _arrays(token_ids, layout, sampled_rows), strict=True):
            ours[:] = theirs
        return (
            layout.blocks_needed <= self.most_blocks
            and layout.positions_needed <= self.most_positions
            and all(0 <= index < bound for indices, bound in self.bounds for index in indices.tolist())
        )

    def play(self, on_progress: OnProgress) -> Floats:
        for jobs, progress in self._parts:
            replay(self._team.wake(), jobs)
            if progress is not None:
                on_progress(progress)
        return self.result


def padded(layout: Layout, sampled_rows: Indices) -> tuple[Layout, Indices]:
    """In one of a few shapes for this count of rows. A spare sampled row costs only part of the last layer."""
    rows, (sequences, blocks) = len(layout.positions), layout.block_tables.shape

    def rounded_up(count: int) -> int:
        return max(count, min(rows, count + -count % USUAL_ROWS))

    tables = np.zeros((rounded_up(sequences), 1 << max(blocks, 64).bit_length()), np.int64)
    sampled = np.zeros(rounded_up(len(sampled_rows)), np.int64)
    tables[:sequences, :blocks], sampled[: len(sampled_rows)] = layout.block_tables, sampled_rows
    return replace(layout, block_tables=tables), sampled


def _arrays(token_ids: Indices, layout: Layout, sampled_rows: Indices) -> list[Indices]:
    return [token_ids, sampled_rows, layout.positions, layout.sequences, layout.slots, layout.block_tables]

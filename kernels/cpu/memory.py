"""Arrays that start on a cache line and that the OS commits only as they are written."""

import itertools
import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sluiceway.kernels.cpu.target import CACHE_LINE_BYTES

_HUGE_PAGE_BYTES = 2 << 20
_GAP_BYTES = 8192
_ARENA_BYTES = 32 * _HUGE_PAGE_BYTES
_stagger = itertools.count(0, 317 * 4096)  # the golden section of a huge page, which spreads any number evenly


def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32, head_bytes: int = 0) -> NDArray[Any]:
    """In huge pages, after a head of small ones."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    pages = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    whole = np.frombuffer(pages, np.uint8)
    start = -(whole.ctypes.data + head_bytes) % _HUGE_PAGE_BYTES
    # Only whole huge pages are asked for, so that a tail does not commit more than it uses.
    if huge_bytes := max(size - head_bytes, 0) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES:
        with suppress(AttributeError, OSError):  # not every OS has them
            pages.madvise(mmap.MADV_HUGEPAGE, start + head_bytes, huge_bytes)
    return whole[start : start + size].view(dtype).reshape(shape)


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`, whose own arrays would have each vector straddle two cache lines."""
    space = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, space.data, -space.ctypes.data % CACHE_LINE_BYTES)


def growing_zeros(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """For arrays that fill in step with each other. Each comes to its huge pages after another number of small ones,
    or one step would stall while the OS cleared a new page for every one of them. So little use commits little.
    """
    return zeros(shape, head_bytes=_HUGE_PAGE_BYTES // 8 + next(_stagger) % _HUGE_PAGE_BYTES)


def per_thread(threads: int, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Scratch of at least `shape` for each thread, spaced so that one core's prefetcher leaves the next one's alone."""
    spare = math.ceil(_GAP_BYTES / (math.prod(shape[1:]) * np.dtype(dtype).itemsize))
    return zeros((threads, shape[0] + spare, *shape[1:]), dtype)


class Arena:
    """Lays arrays end to end, so that those smaller than a huge page still lie in huge pages."""

    def __init__(self) -> None:
        self._free = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = zeros((size + _ARENA_BYTES,), np.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE_BYTES :]
        return taken.view(dtype).reshape(shape)

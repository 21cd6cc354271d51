"""What this machine can do at best, and so the fastest that any engine could finish a workload.

Usage: python -m benchmarks.limits
"""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core import cgutils

from benchmarks.peers.pipe import Requests
from sluiceway.engine.machine import usable_cores
from sluiceway.kernels.cpu import memory
from sluiceway.kernels.cpu.integers import emit_dot
from sluiceway.kernels.cpu.jit import Floats, emit_address, intrinsic
from sluiceway.kernels.cpu.simd import FLOATS, INTS, emit_multiply_add, emit_splat, load, prefetch, splat, sum_lanes
from sluiceway.kernels.cpu.target import LANES, SHRINKS_WEIGHTS

CHAINS, STEPS, READ_BYTES, TRIES = 12, 20_000_000, 1 << 30, 5
WEIGHT_BYTES = {"none": 1.5 if SHRINKS_WEIGHTS else 2, "int8": 1, "int4": 0.5}  # of a bfloat16 checkpoint


class Limits(NamedTuple):
    float_operations: float  # all of these in a second
    byte_operations: float
    bytes_read: float

    def __str__(self) -> str:
        return "{:,.0f} GFLOP/s in float32, {:,.0f} GOP/s in int8, {:.0f} GB/s".format(*(rate / 1e9 for rate in self))

    def seconds(self, config: Any, requests: Requests, quantization: str) -> float:
        """For a Llama, with ideal reuse of prefixes, float32 attention, and one token of an answer in each step."""
        width, layers = config.hidden_size, config.num_hidden_layers
        queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
        body = layers * width * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        head = width * config.vocab_size
        rate = self.float_operations if quantization == "none" else self.byte_operations

        def arithmetic(start: int, stop: int, outputs: int) -> float:
            attention = 2 * layers * queries * (stop**2 - start**2)
            return 2 * (body * (stop - start) + head * outputs) / rate + attention / self.float_operations

        ordered = sorted(requests, key=lambda request: request["token_ids"])
        prompts = [request["token_ids"] for request in ordered]
        shared = [0, *(len(commonprefix(pair)) for pair in pairwise(prompts))]  # noqa: RUF071
        in_all = sum(
            arithmetic(start, len(request["token_ids"]) + request["max_tokens"] - 1, request["max_tokens"])
            for start, request in zip(shared, ordered, strict=True)
        )
        step = (body + head) * WEIGHT_BYTES[quantization] / self.bytes_read
        slowest = max(arithmetic(0, len(r["token_ids"]), 1) + (r["max_tokens"] - 1) * step for r in requests)
        return max(in_all, slowest)


def _chains(kind: Any, emit_step: Callable[..., Any]) -> Callable[..., Any]:
    """Independent sums that never leave the registers."""

    @intrinsic
    def run(_: Any, array: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            starts = (cgutils.intp_t(chain * LANES) for chain in range(CHAINS + 1))
            operand, *homes = (emit_address(context, builder, array, args[0], start, kind) for start in starts)
            totals = [cgutils.alloca_once_value(builder, builder.load(home, align=4)) for home in homes]
            with cgutils.for_range(builder, cgutils.intp_t(STEPS)):
                value = builder.load_atomic(builder.bitcast(operand, kind.element.as_pointer()), "acquire", 4)
                factor = emit_splat(builder, value)
                for total in totals:
                    builder.store(emit_step(builder, builder.load(total), factor), total)
            for total, home in zip(totals, homes, strict=True):
                builder.store(builder.load(total), home, align=4)

        return types.void(array), emit

    return numba.njit(nogil=True)(lambda array: run(array))


@numba.njit(nogil=True)
def _read(array: Floats) -> float:
    total, half = splat(0.0), len(array) // 2
    for at in range(0, half, LANES):
        prefetch(array, at + 1024)
        prefetch(array, half + at + 1024)
        total = total + (load(array, at) + load(array, half + at))
    return sum_lanes(total)


def _take_a_core(numbers: Iterator[int]) -> None:
    """Threads that have just woken may otherwise share one for the whole of a short measurement."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[next(numbers) :: usable_cores()])


def measure() -> Limits:
    threads = usable_cores()

    def rate(work: Callable[[Floats], Any], floats: int) -> float:
        arrays, times = [memory.zeros((floats,)) for _ in range(threads)], []
        for array in arrays:
            array.fill(0)
        with ThreadPoolExecutor(threads, initializer=_take_a_core, initargs=(iter(range(threads)),)) as pool:
            for _ in range(TRIES):
                started = time.perf_counter()
                list(pool.map(work, arrays))
                times.append(time.perf_counter() - started)
        return threads / min(times)

    operations, floats = 2 * CHAINS * STEPS * LANES, READ_BYTES // 4 // threads // 1024 * 1024
    return Limits(
        operations * rate(_chains(FLOATS, lambda builder, total, x: emit_multiply_add(builder, x, x, total)), 1024),
        4 * operations * rate(_chains(INTS, lambda builder, total, x: emit_dot(builder, total, total, x)), 1024),
        4 * floats * rate(_read, floats),
    )


if __name__ == "__main__":
    print(measure())

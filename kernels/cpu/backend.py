"""The `cpu` backend. The kernels check no bounds, so shapes and indices are checked here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from sluiceway.kernels.backend import (
    Activation,
    Backend,
    ExpertWeights,
    Heads,
    Indices,
    Norm,
    OnProgress,
    Quantization,
    Rotation,
    Routing,
    Rows,
    Scoring,
    Weights,
)
from sluiceway.kernels.cpu import attention, grouped, integers, matmul, memory, packing, pointwise, sampling
from sluiceway.kernels.cpu.activations import CODES
from sluiceway.kernels.cpu.attention import Cache
from sluiceway.kernels.cpu.grouped import Experts
from sluiceway.kernels.cpu.jit import Floats, plain_indices
from sluiceway.kernels.cpu.layout import Layout
from sluiceway.kernels.cpu.packing import Matrix
from sluiceway.kernels.cpu.quantization import round_rows
from sluiceway.kernels.cpu.recording import MOST_RECORDINGS, USUAL_ROWS, Recording, SharedMemory, padded
from sluiceway.kernels.cpu.team import Team
from sluiceway.kernels.sampling import Sampling


class CpuBackend(Backend[NDArray[Any], Matrix, Experts, Cache, Layout]):
    """Activations are C-contiguous float32 arrays. One thread at a time may call a backend."""

    device = torch.device("cpu")

    def __init__(self, threads: int, quantization: Quantization = "none") -> None:
        self._bits = {"none": None, "int8": 8, "int4": 4}[quantization]
        self.cache_dtype = torch.bfloat16 if self._bits else torch.float32
        self._team = Team(threads)
        self._weights = memory.Arena()
        self._scratch = memory.per_thread(threads, (matmul.SCRATCH_FLOATS,))
        self._attention_scratch: dict[Heads, tuple[Floats, Indices]] = {}
        self._recordings: dict[tuple[Any, ...], Recording] = {}  # the longest unused first
        self._recording: Recording | None = None  # the one being made
        self._last_key: tuple[Any, ...] = ()
        self._recordings_memory: SharedMemory = {}

    def load_tensor(self, tensor: torch.Tensor) -> Floats:
        return tensor.detach().float().contiguous().numpy()

    def load_matrix(self, weights: Weights) -> Matrix:
        return packing.pack(self._weights, self._bits, weights)

    def load_gated_matrix(self, gate: Weights, up: Weights) -> Matrix:
        return packing.pack(self._weights, self._bits, gate, up)

    def load_experts(self, routing: Routing, experts: Iterable[ExpertWeights]) -> Experts:
        _require(0 < routing.chosen <= routing.experts, "chosen experts")
        return grouped.pack(self._weights, self._bits, routing, experts)

    def new_cache(self, blocks: int, heads: Heads) -> Cache:
        self._recordings.clear()  # they may point into a cache that this one replaces
        if heads not in self._attention_scratch:
            self._attention_scratch[heads] = attention.allocate_scratch(self._team.threads, heads)
        return Cache.allocate(blocks, heads, in_pairs=self.cache_dtype == torch.bfloat16 and heads.width % 2 == 0)

    def load_indices(self, indices: Indices) -> Indices:
        return plain_indices(indices)

    def lay_out(self, rows: Rows) -> Layout:
        return Layout.of(rows)

    def run_step(
        self, compute: Callable[..., Any], token_ids: Indices, rows: Rows, sampled: Indices, on_progress: OnProgress
    ) -> Any:
        token_ids, layout, sampled = self.load_indices(token_ids), self.lay_out(rows), self.load_indices(sampled)
        inputs = token_ids, *padded(layout, sampled)
        key = compute, len(token_ids), len(layout.positions), len(inputs[2]), inputs[1].block_tables.shape
        is_repeat, self._last_key = key == self._last_key, key
        if recording := self._recordings.pop(key, None):
            self._recordings[key] = recording
            if recording.is_complete and recording.take_inputs(*inputs):
                return recording.play(on_progress)[: len(sampled)].copy()
        elif is_repeat or len(token_ids) <= USUAL_ROWS:
            recording = self._recordings[key] = self._record(compute, inputs, on_progress)
            if len(self._recordings) > MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            return recording.result[: len(sampled)].copy()
        return compute(token_ids, layout, sampled, on_progress)

    def embed(self, table: Matrix, indices: Indices, scale: float = 1.0) -> Floats:
        self._require_below(indices, table.outputs, "token ids")
        _require(table.bits != 4, "table's bits")
        y = self._empty((len(indices), table.inputs))
        matmul.look_up(self._team.wake(), table.panels, indices, float(scale), y, self._scratch)
        return y

    def linear(self, x: Floats, matrix: Matrix, activation: Activation | None = None) -> Floats:
        y, panels = self._empty((len(x), matrix.outputs)), matrix.panels
        x = self._operand(x, matrix)
        matmul.multiply(self._team.wake(), x, panels, matrix.bias, CODES[activation], matrix.is_gated, y, self._scratch)
        return y

    gated_linear = linear  # a matrix knows that it is gated

    def mix_experts(self, x: Floats, router_logits: Floats, experts: Experts, activation: Activation) -> Floats:
        if self._recording:
            self._recording.is_complete = False  # the jobs depend on the routing
        routing, rows = experts.routing, len(x)
        _require(router_logits.shape == (rows, routing.experts), "router's logits")
        shares, places = self._empty((rows, routing.chosen)), np.empty((rows, routing.chosen), np.int64)
        sources, starts = np.empty(places.size, np.int64), np.zeros(routing.experts + 1, np.int64)
        grouped.route(router_logits, routing.renormalises, shares, places, sources, starts)
        hidden = self._multiply_groups(x.take(sources, axis=0), starts, experts.gate_up, activation)
        outputs = self._multiply_groups(hidden, starts, experts.down, None)
        y = self._empty((rows, experts.down.outputs))
        grouped.mix(self._team.wake(), outputs, shares, places, y)
        return y

    def add_norm(self, residual: Floats, delta: Floats | None, norm: Norm[Floats]) -> Floats:
        shape, addend, weight, bias = residual.shape, residual if delta is None else delta, norm.weight, norm.bias
        _require(addend.shape == shape and len(weight) == shape[1], "norm shapes")
        y, board = self._empty(shape), self._team.wake()
        if bias is None:
            pointwise.add_rms_norm(board, residual, addend, delta is not None, weight, float(norm.epsilon), y)
        else:
            _require(len(bias) == shape[1], "norm shapes")
            pointwise.add_layer_norm(board, residual, addend, delta is not None, weight, bias, float(norm.epsilon), y)
        return y

    def rotate_and_store(self, qkv: Floats, rotation: Rotation[Floats], layout: Layout, cache: Cache) -> Floats:
        """Returns `qkv` itself, whose rows start with their queries."""
        _require_fit(qkv, layout, cache)
        cos, sin, heads, board = rotation.cos, rotation.sin, cache.heads, self._team.wake()
        positions, pairs = shape = cos.shape
        _require(
            shape == sin.shape and positions >= layout.positions_needed and 2 * pairs <= heads.width, "rotary tables"
        )
        if recording := self._recording:
            recording.most_positions = min(recording.most_positions, positions)
            recording.most_blocks = min(recording.most_blocks, len(cache.keys))
        if rotation.head_norms:
            query, key = rotation.head_norms
            _require(len(query.weight) == len(key.weight) == heads.width, "norm shapes")
            pointwise.norm_heads(board, qkv, heads.query, heads.key_value, query.weight, key.weight, float(key.epsilon))
        pointwise.rotate_and_store(board, qkv, cos, sin, layout.positions, layout.slots, *cache.for_writing)
        return qkv

    def attend(self, queries: Floats, scoring: Scoring, layout: Layout, cache: Cache) -> Floats:
        _require_fit(queries, layout, cache)
        heads, window = cache.heads, scoring.window or attention.NO_WINDOW
        _require(window > 0, "window's bounds")
        y = self._empty((len(queries), heads.query * heads.width))
        notes, counts = self._attention_scratch[heads]
        attention.attend(
            self._team.wake(),
            queries,
            layout.positions,
            layout.sequences,
            layout.block_tables,
            cache.keys,
            cache.values,
            float(scoring.scale),
            window,
            float(scoring.soft_cap or 0),
            y,
            notes,
            counts,
        )
        return y

    def take_rows(self, x: Floats, rows: Indices) -> Floats:
        self._require_below(rows, len(x), "rows")
        y = self._empty((len(rows), x.shape[1]))
        pointwise.take_rows(self._team.wake(), x, rows, y)
        return y

    def soft_cap(self, x: Floats, cap: float) -> Floats:
        pointwise.soft_cap(self._team.wake(), x, float(cap))
        return x

    def sample(self, logits: Floats, samplings: Sequence[Sampling]) -> list[int]:
        return sampling.sample(self._team, logits, samplings)

    def _record(
        self, compute: Callable[..., Any], inputs: tuple[Indices, Layout, Indices], on_progress: OnProgress
    ) -> Recording:
        def note_progress(share: float) -> None:
            recording.end_part(share)
            on_progress(share)

        recording = self._recording = Recording(self._team, self._recordings_memory, *inputs)
        try:
            with self._team.recording():
                recording.result = compute(*recording.inputs, note_progress)
                recording.end_part(None)
        finally:
            self._recording = None
        return recording

    def _empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        return self._recording.empty(shape, dtype) if self._recording else memory.aligned(shape, dtype)

    def _require_below(self, indices: Indices, bound: int, what: str) -> None:
        _require(len(indices) == 0 or (indices.min() >= 0 and indices.max() < bound), what)
        if self._recording:
            self._recording.bounds.append((indices, bound))

    def _multiply_groups(self, x: Floats, starts: Indices, matrix: Matrix, activation: Activation | None) -> Floats:
        y, bands = self._empty((len(x), matrix.outputs)), np.empty((len(x), 3), np.int64)
        layer = matrix.panels, matrix.bias, CODES[activation], matrix.is_gated
        grouped.multiply(self._team.wake(), self._operand(x, matrix), starts, *layer, y, self._scratch, bands)
        return y

    def _operand(self, x: Floats, matrix: Matrix) -> NDArray[Any]:
        """`x` in the form that this matrix is multiplied by."""
        _require(x.shape[1] == matrix.inputs, "inputs")
        if not matrix.bits:
            return x
        group = integers.GROUPS[matrix.bits]
        words = self._empty((-(-matrix.inputs // group), len(x), integers.CODES + group // 4), np.int32)
        round_rows(self._team.wake(), x, integers.OFFSETS[matrix.bits], words, self._scratch)
        return words


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"The {what} do not fit this operation")


def _require_fit(qkv: Floats, layout: Layout, cache: Cache) -> None:
    heads = cache.heads
    _require(qkv.shape == (len(layout.positions), (heads.query + 2 * heads.key_value) * heads.width), "heads")
    _require(layout.blocks_needed <= len(cache.keys), "block tables")

"""The operations a decoder is made of. `reference` states what each one means; other backends must agree with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from sluiceway.kernels.sampling import Sampling

BLOCK_TOKENS = 16

Indices = NDArray[np.int64]
Activation = Literal["silu", "gelu", "gelu_tanh"]
Quantization = Literal["none", "int8", "int4"]
# Told the share of the step that is done, before each layer. It may raise to end the step there.
OnProgress = Callable[[float], None]


class HasPositions(Protocol):
    @property
    def positions(self) -> Any:
        """Each row's position, as `load_indices` would give it."""


# Each backend keeps these in its own form; the decoder only passes them along.
Tensor = TypeVar("Tensor")
Matrix = TypeVar("Matrix")
Experts = TypeVar("Experts")
Cache = TypeVar("Cache")
Layout = TypeVar("Layout", bound=HasPositions)


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int
    width: int


@dataclass(frozen=True)
class Weights:
    """A linear layer as the checkpoint holds it: [outputs, inputs] in float32, float16 or bfloat16."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    least_bits: int = 4  # a backend that quantises keeps at least this many

    @staticmethod
    def stack(*layers: "Weights") -> "Weights":
        """One layer that gives the outputs of all these in turn. Either all have a bias or none has."""
        biases = [layer.bias for layer in layers if layer.bias is not None]
        return Weights(torch.cat([layer.weight for layer in layers]), torch.cat(biases) if biases else None)


class ExpertWeights(NamedTuple):
    """A gated MLP with no biases."""

    gate: Weights
    up: Weights
    down: Weights


@dataclass(frozen=True)
class Routing:
    """A row goes to its `chosen` likeliest experts, by the softmax of the router's logits. A tie goes to the first."""

    experts: int
    chosen: int
    renormalises: bool  # whether the chosen ones' probabilities are scaled to add up to one


@dataclass(frozen=True)
class Norm(Generic[Tensor]):
    """An RMS norm or, with a bias, a LayerNorm, which first takes away the mean."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Rotation(Generic[Tensor]):
    """What happens to each query and key head: an RMS norm where there is one, then the rotary embedding.

    `cos` and `sin` are [positions, pairs], and pair feature i with feature i + pairs. A head's later features stay as
    they are, so with no pairs nothing turns.
    """

    cos: Tensor
    sin: Tensor
    head_norms: tuple[Norm[Tensor], Norm[Tensor]] | None = None  # for queries and for keys, with one epsilon


@dataclass(frozen=True)
class Scoring:
    """A score is query . key * scale, and then `soft_cap`ped."""

    scale: float
    window: int | None = None  # how many tokens a row sees, itself included
    soft_cap: float | None = None


@dataclass(frozen=True)
class Rows:
    """One step's tokens, flat and unpadded. Sequence i owns rows `starts[i]:starts[i + 1]`, at consecutive positions.

    Its token at position p lies in block `block_tables[i, p // BLOCK_TOKENS]`. Sequences may share blocks, also
    blocks that another sequence writes in this very step.
    """

    positions: Indices
    starts: Indices
    block_tables: Indices


class Backend(ABC, Generic[Tensor, Matrix, Experts, Cache, Layout]):
    """Activations are [rows, features]. Every operation accepts zero rows.

    From `embed` to `soft_cap`, operations take only constants and what the backend itself made, and the shape of a
    result follows from the shapes given. So on a GPU none waits for the device, and a step can be replayed as a graph.
    """

    device: torch.device
    cache_dtype: torch.dtype

    @abstractmethod
    def load_tensor(self, tensor: torch.Tensor) -> Tensor:
        """Takes in a norm's weights or a rotary table, and keeps it in float32 whatever the activations are."""

    @abstractmethod
    def load_matrix(self, weights: Weights) -> Matrix:
        """Takes in a layer for `linear` or a table for `embed`. One result serves both when they are tied."""

    @abstractmethod
    def load_gated_matrix(self, gate: Weights, up: Weights) -> Matrix:
        """Takes in a pair of layers for `gated_linear`."""

    @abstractmethod
    def load_experts(self, routing: Routing, experts: Iterable[ExpertWeights]) -> Experts:
        """Takes in a layer's experts. Each is read as it is asked for, so none should be held on to."""

    @abstractmethod
    def new_cache(self, blocks: int, heads: Heads) -> Cache:
        """Keys and values for one layer. Slots past a sequence's end hold leftovers, which must never be used."""

    @abstractmethod
    def load_indices(self, indices: Indices) -> Tensor:
        """Takes in a step's token ids for `embed`, or its rows for `take_rows`."""

    @abstractmethod
    def lay_out(self, rows: Rows) -> Layout:
        """Works out, once a step, what every layer's attention needs to know about the rows."""

    def run_step(
        self, compute: Callable[..., Tensor], token_ids: Indices, rows: Rows, sampled: Indices, on_progress: OnProgress
    ) -> Tensor:
        """Takes in a step's inputs for `compute`, whose operations must depend only on their shapes.

        It returns a row for each of `sampled`.
        """
        return compute(self.load_indices(token_ids), self.lay_out(rows), self.load_indices(sampled), on_progress)

    @abstractmethod
    def embed(self, table: Matrix, indices: Tensor, scale: float = 1.0) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor: ...

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        """activation(gate(x)) * up(x)."""

    @abstractmethod
    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, activation: Activation) -> Tensor:
        """For each row, the sum over its chosen experts of probability * down(activation(gate(x)) * up(x))."""

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm[Tensor]) -> Tensor:
        """Adds `delta` to `residual` in place, and returns the norm of the sum."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, rotation: Rotation[Tensor], layout: Layout, cache: Cache) -> Tensor:
        """Writes the rows' rotated keys and their values to the cache, and returns rotated queries for `attend`.

        A row of `qkv` is its query heads, then its key heads, then its value heads; it may be overwritten.
        """

    @abstractmethod
    def attend(self, queries: Tensor, scoring: Scoring, layout: Layout, cache: Cache) -> Tensor:
        """Causal attention over the cache."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """A copy of the chosen rows."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). `x` may be overwritten."""

    @abstractmethod
    def sample(self, logits: Tensor, samplings: Sequence[Sampling]) -> list[int]:
        """One token for each row. `logits` may be overwritten."""


AnyBackend = Backend[Any, Any, Any, Any, Any]

"""The one decoder, written over a backend's operations. A model's family says what each part is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from sluiceway.engine.checkpoint import Checkpoint
from sluiceway.engine.families.llama import Dense, Llama, NormWeights, Sparse
from sluiceway.kernels.backend import (
    Activation,
    AnyBackend,
    Indices,
    Norm,
    OnProgress,
    Rotation,
    Rows,
    Scoring,
    Weights,
)

# An error in a table goes straight into the logits, and one in a router picks another expert.
TABLE_BITS, ROUTER_BITS = 8, 32

Mlp = Callable[[AnyBackend, Any], Any]  # takes the backend, since a GPU's start-up check puts in another


@dataclass(frozen=True)
class Layer:
    before_attention: Norm[Any]
    qkv: Any
    rotation: Rotation[Any]
    scoring: Scoring
    attention_output: Any
    after_attention: Norm[Any] | None
    before_mlp: Norm[Any]
    mlp: Mlp
    after_mlp: Norm[Any] | None


class Decoder:
    def __init__(self, checkpoint: Checkpoint, backend: AnyBackend, cache_blocks: int, max_tokens: int) -> None:
        family = checkpoint.family
        self.backend, self.heads = backend, family.heads
        self.embedding_scale, self.logit_cap = family.embedding_scale, family.logit_cap
        self.embedding = self._load_table(family.embedding(), otherwise=None)
        self.head = self._load_table(family.head(), otherwise=self.embedding)
        self.position_embedding = self._load_table(family.position_embedding(), otherwise=None)
        self.final_norm = self._load_norm(family.final_norm())
        tables = cache(lambda kind: [backend.load_tensor(table) for table in family.rotary_tables(kind, max_tokens)])
        self.layers = [
            self._load_layer(family, index, *tables(family.rotary_kind(index)))
            for index in range(checkpoint.layer_count)
        ]
        self.allocate_cache(cache_blocks)

    def allocate_cache(self, blocks: int) -> None:
        """Replaces the cache with an empty one. The old one goes first, so that the two need not fit together."""
        self.caches: list[Any] = []
        self.caches = [self.backend.new_cache(blocks, self.heads) for _ in self.layers]

    def copy_block(self, source: int, target: int) -> None:
        """For the cpu kernels. On a GPU, the launches would take longer than the few tokens that they save."""
        for kv_cache in self.caches:
            kv_cache.copy_block(source, target)

    def forward(self, token_ids: Indices, rows: Rows, sampled_rows: Indices, on_progress: OnProgress) -> Any:
        """Fills the cache for every row, and returns the logits of the sampled ones."""
        return self.logits(self.backend.run_step(self.hidden_states, token_ids, rows, sampled_rows, on_progress))

    def hidden_states(self, token_ids: Any, layout: Any, sampled_rows: Any, on_progress: OnProgress) -> Any:
        ops, count = self.backend, len(self.layers)
        residual = ops.embed(self.embedding, token_ids, self.embedding_scale)
        delta = None if self.position_embedding is None else ops.embed(self.position_embedding, layout.positions)
        for index, (layer, kv_cache) in enumerate(zip(self.layers, self.caches, strict=True)):
            on_progress(index / count)
            qkv = ops.linear(ops.add_norm(residual, delta, layer.before_attention), layer.qkv)
            x = ops.attend(ops.rotate_and_store(qkv, layer.rotation, layout, kv_cache), layer.scoring, layout, kv_cache)
            if index == count - 1:  # the cache is complete, so the other rows have nothing left to give
                x, residual = ops.take_rows(x, sampled_rows), ops.take_rows(residual, sampled_rows)
            delta = ops.linear(x, layer.attention_output)
            if layer.after_attention:
                delta = ops.add_norm(delta, None, layer.after_attention)
            delta = layer.mlp(ops, ops.add_norm(residual, delta, layer.before_mlp))
            if layer.after_mlp:
                delta = ops.add_norm(delta, None, layer.after_mlp)
        return ops.add_norm(residual, delta, self.final_norm)

    def logits(self, hidden_states: Any) -> Any:
        logits = self.backend.linear(hidden_states, self.head)
        return self.backend.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def _load_table(self, weights: Weights | None, otherwise: Any) -> Any:
        return otherwise if weights is None else self.backend.load_matrix(replace(weights, least_bits=TABLE_BITS))

    def _load_layer(self, family: Llama, index: int, cos: Any, sin: Any) -> Layer:
        ops, norms = self.backend, family.layer_norms(index)
        head_norms = [self._load_norm(norm) for norm in family.head_norms(index)]
        return Layer(
            before_attention=self._load_norm(norms.before_attention),
            qkv=ops.load_matrix(family.qkv(index)),
            rotation=Rotation(cos, sin, (head_norms[0], head_norms[1]) if head_norms else None),
            scoring=family.scoring(index),
            attention_output=ops.load_matrix(family.attention_output(index)),
            after_attention=norms.after_attention and self._load_norm(norms.after_attention),
            before_mlp=self._load_norm(norms.before_mlp),
            mlp=self._load_mlp(family.mlp(index), family.activation),
            after_mlp=norms.after_mlp and self._load_norm(norms.after_mlp),
        )

    def _load_mlp(self, mlp: Dense | Sparse, activation: Activation) -> Mlp:
        loader = self.backend
        if isinstance(mlp, Sparse):
            router = loader.load_matrix(replace(mlp.router, least_bits=ROUTER_BITS))
            experts = loader.load_experts(mlp.routing, mlp.experts)
            return lambda ops, x: ops.mix_experts(x, ops.linear(x, router), experts, activation)
        if mlp.gate is None:
            up, down = loader.load_matrix(mlp.up), loader.load_matrix(mlp.down)
            return lambda ops, x: ops.linear(ops.linear(x, up, activation), down)
        gate_up, down = loader.load_gated_matrix(mlp.gate, mlp.up), loader.load_matrix(mlp.down)
        return lambda ops, x: ops.linear(ops.gated_linear(x, gate_up, activation), down)

    def _load_norm(self, norm: NormWeights) -> Norm[Any]:
        load = self.backend.load_tensor
        return Norm(load(norm.weight), norm.epsilon, None if norm.bias is None else load(norm.bias))

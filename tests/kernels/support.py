"""Seeded inputs, and a way to drive any backend's attention with them."""

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

from sluiceway.kernels.backend import BLOCK_TOKENS, ExpertWeights, Heads, Norm, Rotation, Rows, Scoring, Weights

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
seeds = st.integers(0, 2**32)
head_shapes = st.builds(
    lambda group, key_value, width: Heads(group * key_value, key_value, width),
    st.sampled_from([1, 2, 3, 7, 16]),
    st.integers(1, 3),
    st.sampled_from([2, 6, 20, 64, 80, 128]),
)
ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]
windows = st.sampled_from([None, 1, 16, 21, 128, 129, 200])
attention_options = st.fixed_dictionaries(
    {"window": windows, "soft_cap": st.sampled_from([None, 1.5, 50]), "has_norms": st.booleans()},
    optional={"pairs": st.integers(0, 1), "scale": st.just(0.05)},
)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_layer(rng, outputs, inputs, dtype=torch.float32, has_bias=False):
    weight = torch.from_numpy(normal(rng, outputs, inputs) / inputs**0.5).to(dtype)
    return Weights(weight, torch.from_numpy(normal(rng, outputs)).to(dtype) if has_bias else None)


def random_experts(rng, count, width, inner, dtype=torch.float32):
    shapes = (inner, width), (inner, width), (width, inner)
    return [ExpertWeights(*(random_layer(rng, *shape, dtype) for shape in shapes)) for _ in range(count)]


def tensor(backend, array):
    return backend.load_tensor(torch.tensor(array))


def fenced(array):
    """A copy that ends against a forbidden page, so that an overrun crashes the test run."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = whole[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=2e-5, atol=2e-5, equal_nan=False)


@dataclass(frozen=True)
class Stream:
    """A sequence's `qkv` rows and its blocks."""

    qkv: np.ndarray
    table: list[int]


def random_streams(rng, heads, lengths, shared_tokens=0):
    """Sequences on shuffled blocks. They start alike for `shared_tokens`, and share the blocks that this fills."""
    features = (heads.query + 2 * heads.key_value) * heads.width
    counts = [-(-(shared_tokens + length) // BLOCK_TOKENS) for length in lengths]
    free = iter(rng.permutation(sum(counts)).tolist())
    prefix, shared = normal(rng, shared_tokens, features), [next(free) for _ in range(shared_tokens // BLOCK_TOKENS)]
    streams = [
        Stream(
            np.concatenate([prefix, normal(rng, length, features)]),
            shared + [next(free) for _ in range(count - len(shared))],
        )
        for length, count in zip(lengths, counts, strict=True)
    ]
    return streams, sum(counts)


class Attention:
    """One layer's cache, full of NaN leftovers."""

    def __init__(self, backend, heads, blocks, positions=1024, pairs=None, has_norms=False, **scoring):
        self.backend, self.cache = backend, backend.new_cache(blocks, heads)
        self.scoring = Scoring(**{"scale": heads.width**-0.5} | scoring)
        if self.cache.keys.dtype == np.int32:  # pairs of bfloat16, where a value is always finite
            self.cache.keys[:], self.cache.values[:] = 0x7FC07FC0, 0x7F007F00
        else:
            self.cache.keys[:] = self.cache.values[:] = np.nan
        rng = np.random.default_rng(0)
        angles = normal(rng, positions, heads.width // 2 if pairs is None else pairs)
        norms = tuple(Norm(tensor(backend, 1 + weight / 4), 1e-5) for weight in normal(rng, 2, heads.width))
        cos, sin = tensor(backend, np.cos(angles)), tensor(backend, np.sin(angles))
        self.rotation = Rotation(cos, sin, norms if has_norms else None)

    def store(self, chunks: Sequence[tuple[Stream, int, int]]):
        tables = np.full((len(chunks), max(len(stream.table) for stream, _, _ in chunks)), 2**40)
        for row, (stream, _, _) in zip(tables, chunks, strict=True):
            row[: len(stream.table)] = stream.table
        positions = np.concatenate([np.arange(start, stop) for _, start, stop in chunks])
        starts = np.cumsum([0] + [stop - start for _, start, stop in chunks])
        layout = self.backend.lay_out(Rows(positions, starts, tables))
        qkv = tensor(self.backend, np.concatenate([stream.qkv[start:stop] for stream, start, stop in chunks]))
        return self.backend.rotate_and_store(qkv, self.rotation, layout, self.cache), layout

    def step(self, chunks: Sequence[tuple[Stream, int, int]]):
        queries, layout = self.store(chunks)
        return np.asarray(self.backend.attend(queries, self.scoring, layout, self.cache))

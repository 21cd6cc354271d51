"""The kernels stay inside their arrays, and the cache costs nothing until it is used."""

import dataclasses

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from sluiceway.kernels.backend import Heads, Norm, Rotation, Routing
from sluiceway.kernels.cpu import matmul
from sluiceway.kernels.cpu.activations import CODES
from sluiceway.kernels.sampling import Sampling
from tests.kernels.support import DTYPES, Attention, fenced, normal, random_experts, random_layer, random_streams


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_layers_stay_in_bounds(cpu, dtype):
    rng = np.random.default_rng(0)
    layer, x = random_layer(rng, 37, 21, dtype), normal(rng, 13, 21)
    for matrix in (cpu.load_matrix(layer), cpu.load_gated_matrix(layer, layer)):
        y, arrays = fenced(np.zeros((13, 37), np.float32)), map(fenced, (x, matrix.panels, matrix.bias))
        matmul.multiply(cpu._team.wake(), *arrays, CODES["silu"], matrix.is_gated, y, cpu._scratch)
        assert_array_equal(y, cpu.linear(x, matrix, "silu"))


def test_the_last_expert_stays_in_bounds(cpu):
    rng = np.random.default_rng(0)
    plain = cpu.load_experts(Routing(3, 3, False), random_experts(rng, 3, 21, 37))
    matrices = (
        dataclasses.replace(m, panels=fenced(m.panels), bias=fenced(m.bias)) for m in (plain.gate_up, plain.down)
    )
    inputs = normal(rng, 5, 21), normal(rng, 5, 3)
    guarded = cpu.mix_experts(*map(fenced, inputs), type(plain)(plain.routing, *matrices), "silu")
    assert_array_equal(guarded, cpu.mix_experts(*inputs, plain, "silu"))


def test_norm_and_sampling_stay_in_bounds(cpu):
    rng = np.random.default_rng(0)
    arrays = normal(rng, 3, 21), normal(rng, 3, 21), normal(rng, 21)
    guarded = cpu.add_norm(*map(fenced, arrays[:2]), Norm(fenced(arrays[2]), 1e-5))
    assert_array_equal(guarded, cpu.add_norm(*arrays[:2], Norm(arrays[2], 1e-5)))
    guarded = cpu.add_norm(fenced(arrays[0]), None, Norm(fenced(arrays[2]), 1e-5, fenced(arrays[2])))
    assert_array_equal(guarded, cpu.add_norm(arrays[0], None, Norm(arrays[2], 1e-5, arrays[2])))
    assert_array_equal(cpu.soft_cap(fenced(arrays[0]), 2.0), cpu.soft_cap(arrays[0], 2.0))
    samplings = [Sampling(1.0, top_p=0.5)] * 3
    assert cpu.sample(fenced(arrays[0]), samplings) == cpu.sample(arrays[0], samplings)


@pytest.mark.parametrize("width", [2, 20, 80])
def test_attention_stays_in_bounds_on_the_last_block(cpu, width):
    heads = Heads(4, 2, width)
    (stream,), blocks = random_streams(np.random.default_rng(0), heads, [48])
    plain, guarded = (Attention(cpu, heads, blocks, positions=48) for _ in range(2))
    guarded.cache = dataclasses.replace(plain.cache, keys=fenced(plain.cache.keys), values=fenced(plain.cache.values))
    _, layout = plain.store([(stream, 0, 48)])
    layout = dataclasses.replace(layout, block_tables=fenced(layout.block_tables))
    queries = cpu.rotate_and_store(
        fenced(stream.qkv), Rotation(fenced(plain.rotation.cos), fenced(plain.rotation.sin)), layout, guarded.cache
    )
    assert_array_equal(cpu.attend(queries, plain.scoring, layout, guarded.cache), plain.step([(stream, 0, 48)]))


def test_an_unused_cache_is_not_resident(cpu):
    before = psutil.Process().memory_info().rss
    cache = cpu.new_cache(4096, Heads(8, 8, 128))
    assert psutil.Process().memory_info().rss - before < cache.keys.nbytes // 10


def test_the_first_blocks_commit_no_huge_pages(cpu):
    caches = [cpu.new_cache(4096, Heads(9, 3, 64)) for _ in range(30)]
    before = psutil.Process().memory_info().rss
    for cache in caches:
        cache.copy_block(1, 0)
    assert psutil.Process().memory_info().rss - before < 10e6

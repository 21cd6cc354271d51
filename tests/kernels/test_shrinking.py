"""bfloat16 weights in 12 bits lose nothing, on whichever CPU the tests run."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sluiceway.kernels.backend import Weights
from sluiceway.kernels.cpu import matmul, shrinking
from sluiceway.kernels.cpu.activations import CODES
from tests.kernels.support import fenced, normal, quick, seeds


@pytest.fixture(autouse=True, scope="module")
def on_any_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shrinking, "SHRINKS_WEIGHTS", True)
        yield


def awkward_weights(rng, outputs, inputs):
    """Outputs of very different sizes, one of them empty, with zeros, subnormals and weights at the edge of range."""
    weights = rng.uniform(0.01, 1.9, (outputs, inputs)) * rng.choice([-1, 1], (outputs, inputs))
    weights[:, 0] = 1.5
    for value in (0, 2.0**-15, -(2.0**-15), 0.99 * 2.0**-15, -1e-9, 1e-39):
        weights[rng.integers(outputs), rng.integers(1, inputs)] = value
    weights *= 2.0 ** rng.integers(-30, 10, (outputs, 1))
    weights[rng.integers(outputs), -1], weights[rng.integers(outputs)] = 1e-39, 0
    return torch.from_numpy(weights).bfloat16()


@quick
@given(seed=seeds, outputs=st.integers(1, 100), inputs=st.integers(120, 300))
def test_every_weight_comes_back_exactly(cpu, seed, outputs, inputs):
    weights = awkward_weights(np.random.default_rng(seed), outputs, inputs)
    matrix = cpu.load_matrix(Weights(weights))
    assert matrix.panels.dtype == shrinking.STORED_AS
    assert_array_equal(cpu.embed(matrix, np.arange(outputs)), weights.float())
    # A stray reaches a sum as two terms, which round once: by less than a millionth of a millionth of the largest.
    error = np.abs(cpu.linear(np.eye(inputs, dtype=np.float32), matrix).T - weights.float().numpy())
    assert (error <= 1e-12 * weights.float().abs().amax(1, keepdim=True).numpy()).all()


@quick
@given(seed=seeds, rows=st.integers(1, 90), outputs=st.integers(1, 70), inputs=st.integers(120, 300))
@example(seed=0, rows=90, outputs=33, inputs=2048)  # the longest panel that is restored
@example(seed=0, rows=90, outputs=33, inputs=2049)
def test_a_row_gets_the_same_bits_alone_and_in_a_batch(cpu, seed, rows, outputs, inputs):
    rng = np.random.default_rng(seed)
    gate, up, x = (
        awkward_weights(rng, outputs, inputs),
        awkward_weights(rng, outputs, inputs),
        normal(rng, rows, inputs),
    )
    plain, gated = cpu.load_matrix(Weights(up)), cpu.load_gated_matrix(Weights(gate), Weights(up))
    for matrix in (plain, gated):
        assert matrix.panels.dtype == shrinking.STORED_AS
        alone = [cpu.linear(row[None], matrix, "silu") for row in x]
        assert_array_equal(cpu.linear(x, matrix, "silu"), np.concatenate(alone))
    sizes = np.maximum(up.double().abs().amax(1).numpy(), 1e-300)
    assert_allclose(cpu.linear(x, plain) / sizes, x @ up.double().numpy().T / sizes, atol=2e-4)


@pytest.mark.parametrize("odd", [0.0, 1e-35, 1e30, float("inf"), float("nan")])
def test_weights_that_do_not_suit_stay_as_they_are(cpu, odd):
    weights = torch.ones(40, 64, dtype=torch.bfloat16)
    assert cpu.load_matrix(Weights(weights)).panels.dtype == shrinking.STORED_AS
    weights[39, 1:] = odd
    matrix = cpu.load_matrix(Weights(weights))
    assert matrix.panels.dtype != shrinking.STORED_AS
    assert_array_equal(cpu.embed(matrix, np.arange(40)), weights.float())


def test_it_saves_nearly_a_quarter_and_stays_in_bounds(cpu):
    rng = np.random.default_rng(0)
    weights = torch.from_numpy(normal(rng, 64, 512)).bfloat16()
    matrix = cpu.load_matrix(Weights(weights))
    assert matrix.panels.nbytes < 0.77 * weights.nbytes
    for rows in (1, 13, 70):
        x, y = normal(rng, rows, 512), fenced(np.zeros((rows, 64), np.float32))
        arrays = map(fenced, (x, matrix.panels, matrix.bias))
        matmul.multiply(cpu._team.wake(), *arrays, CODES[None], False, y, fenced(cpu._scratch))
        assert_array_equal(y, cpu.linear(x, matrix))

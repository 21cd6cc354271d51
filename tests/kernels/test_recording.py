"""A replayed step gives what its operations would, and is checked as they are."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sluiceway.engine.checkpoint import Checkpoint
from sluiceway.engine.decoder import Decoder
from sluiceway.kernels.backend import Rows
from sluiceway.kernels.cpu.backend import CpuBackend
from tests.models import save_tiny_model

BLOCKS, POSITIONS = 4, 40


def decoder_of(folder, family="llama", quantization="none"):
    checkpoint = Checkpoint(save_tiny_model(folder, family=family))
    return Decoder(checkpoint, CpuBackend(2, quantization), BLOCKS, POSITIONS)


def step(decoder, token_id, position, table=(2, 0, 1), sampled=0, on_progress=lambda _: None):
    rows = Rows(np.array([position]), np.array([0, 1]), np.array([table]))
    return decoder.forward(np.array([token_id]), rows, np.array([sampled]), on_progress)


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("family", ["gemma2", "gpt2", "qwen3", "mixtral"])
def test_single_steps_equal_one_long_one_also_in_a_new_cache(tmp_path, family, quantization):
    decoder, token_ids, positions = decoder_of(tmp_path, family, quantization), np.arange(50, 87), np.arange(37)
    whole = decoder.forward(
        token_ids, Rows(positions, np.array([0, 37]), np.array([[3, 1, 2]])), positions, lambda _: None
    )
    for _ in range(2):
        decoder.allocate_cache(BLOCKS)
        assert_array_equal(
            np.concatenate([step(decoder, *pair) for pair in zip(token_ids, positions, strict=True)]), whole
        )
        assert decoder.caches[0].keys.any()


def test_a_replay_calls_no_operation_and_reports_the_same_progress(tmp_path):
    decoder, recorded, replayed = decoder_of(tmp_path), [], []
    first = step(decoder, 5, 0, on_progress=recorded.append)
    decoder.backend.add_norm = None
    assert_array_equal(step(decoder, 5, 0, on_progress=replayed.append), first)
    assert recorded == replayed == [index / len(decoder.layers) for index in range(len(decoder.layers))]


def test_a_step_cut_short_leaves_no_half_recording(tmp_path):
    def cut(share):
        if share:
            raise TimeoutError

    decoder = decoder_of(tmp_path / "cut")
    for _ in range(2):
        with pytest.raises(TimeoutError):
            step(decoder, 7, 0, on_progress=cut)
        assert_array_equal(step(decoder, 5, 0), step(decoder_of(tmp_path / "whole"), 5, 0))


@pytest.mark.parametrize(
    "bad", [{"token_id": 10**6}, {"token_id": -1}, {"position": POSITIONS}, {"table": (BLOCKS, 0, 1)}, {"sampled": 1}]
)
def test_a_replay_refuses_what_is_out_of_bounds(tmp_path, bad):
    decoder, good = decoder_of(tmp_path), {"token_id": 5, "position": 0}
    step(decoder, **good)
    with pytest.raises(ValueError, match="do not fit"):
        step(decoder, **good | bad)


@pytest.mark.parametrize("rows", [20, 70, 130])
def test_steps_that_sample_different_rows_share_a_recording(tmp_path, rows):
    decoder = Decoder(Checkpoint(save_tiny_model(tmp_path)), CpuBackend(2), 9, rows)
    positions, rng = np.arange(rows), np.random.default_rng(0)
    layout = Rows(positions, np.array([0, rows]), np.arange(9)[None])
    prompts = rng.integers(50, 200, (5, rows))
    wholes = [decoder.forward(prompt, layout, positions, lambda _: None) for prompt in prompts]
    for turn, (prompt, whole, count) in enumerate(zip(prompts, wholes, (3, 1, 17, 2, 9), strict=True)):
        if turn == 2:
            decoder.backend.add_norm = None
        sampled = np.sort(rng.choice(rows, count, replace=False))
        assert_array_equal(decoder.forward(prompt, layout, sampled, lambda _: None), whole[sampled])

"""Each family's engine against transformers' static batches, with random weights at a published model's widths.

Both sides get the same token ids and output lengths, decode greedily and use every core. transformers runs in
whichever of bfloat16 and float32 a short trial finds faster. The engine computes in float32.

Usage: python -m benchmarks.families [FAMILY...]
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from benchmarks.peers.hugging_face import BATCH
from benchmarks.published import MODELS, save_random_model
from sluiceway.contracts.settings import Settings
from sluiceway.engine.decoder import Decoder
from sluiceway.engine.engine import Engine
from sluiceway.engine.loading import load_engine
from sluiceway.engine.machine import usable_cores
from tests.models import make_job, run_jobs

TRIAL_STEPS = 3


class Ask(NamedTuple):
    prompt: list[int]
    output_tokens: int


def skewed(seed: int, count: int) -> list[Ask]:
    """The lengths of the seeded `skewed` workload, halved."""
    rng = random.Random(seed)
    return [
        Ask(rng.choices(range(10, 32000), k=rng.randint(5, 60)), min(150, 2 + int(rng.expovariate(1 / 35))))
        for _ in range(count)
    ]


def forgo_last_layer_saving(decoder: Decoder) -> None:
    """The last layer drops the rows that are not sampled. That is little in a whole model, and much in a cut one."""

    def of_every_row(token_ids: Any, layout: Any, sampled_rows: Any, on_progress: Any) -> Any:
        every_row = hidden_states(token_ids, layout, np.arange(len(token_ids)), on_progress)
        return decoder.backend.take_rows(every_row, sampled_rows)

    hidden_states, decoder.hidden_states = decoder.hidden_states, of_every_row


def time_engine(engine: Engine, asks: list[Ask], tenant: str) -> float:
    options = {"tenant": tenant, "priority": "bulk", "temperature": 0, "ignore_eos": True}
    jobs = [make_job(ask.prompt, max_tokens=ask.output_tokens, **options) for ask in asks]
    started = time.perf_counter()
    outcomes = run_jobs(engine, jobs)
    seconds = time.perf_counter() - started
    if [len(outcome.token_ids) for outcome in outcomes] != [ask.output_tokens for ask in asks]:
        raise SystemExit("The engine did not give every token that was asked for")
    return seconds


class StepClock(list[float]):
    """A streamer that notes when the prompt and each token came."""

    def put(self, _: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, batch: list[Ask], steps: int, **options: Any) -> None:
    width = max(len(ask.prompt) for ask in batch)
    ids = torch.tensor([[0] * (width - len(ask.prompt)) + ask.prompt for ask in batch])
    options |= {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    if model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=steps, **options).shape[1] != width + steps:
        raise SystemExit("transformers did not give every token that was asked for")


def batches(asks: list[Ask]) -> list[tuple[list[Ask], int]]:
    """Each batch runs until its longest answer ends."""
    groups = (asks[first : first + BATCH] for first in range(0, len(asks), BATCH))
    return [(group, max(ask.output_tokens for ask in group)) for group in groups]


def use_faster_dtype(model: Any, asks: list[Ask]) -> None:
    def estimate(dtype: torch.dtype) -> float:
        generate(model.to(dtype), asks[:BATCH], 1 + TRIAL_STEPS, streamer=(clock := StepClock()))
        prompt_seconds, *step_seconds = np.diff(clock)
        return sum(prompt_seconds + (steps - 1) * min(step_seconds) for _, steps in batches(asks))

    model.to(min((torch.float32, torch.bfloat16), key=estimate))


def time_transformers(model: Any, asks: list[Ask]) -> float:
    started = time.perf_counter()
    for batch, steps in batches(asks):
        generate(model, batch, steps)
    return time.perf_counter() - started


def compare(family: str, layers: int, asks: list[Ask], rounds: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(Path(folder), family, layers)
        engine = load_engine(Settings(model=folder, device="cpu", max_model_len=1024, kv_cache_tokens=16384))
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.set_num_threads(usable_cores())  # loading the engine left torch, and so the peer, with one
    forgo_last_layer_saving(engine.runner.decoder)
    use_faster_dtype(peer, asks)
    # A new tenant has nothing in the prefix cache.
    turns = [(time_engine(engine, asks, f"t{turn}"), time_transformers(peer, asks)) for turn in range(rounds)]
    ours, theirs = (sum(ask.output_tokens for ask in asks) / median(seconds) for seconds in zip(*turns, strict=True))
    model, dtype = MODELS[family], str(peer.dtype).removeprefix("torch.")
    return f"| {model.name} | {layers} of {model.layers} | {ours:.0f} | {theirs:.0f} ({dtype}) | {ours / theirs:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--layers", type=int, help="default: the few that benchmarks.published lists")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(MODELS):
        parser.error(f"no such family: {', '.join(unknown)}")
    logging.disable_progress_bar()
    asks = skewed(arguments.seed, arguments.requests)
    prompt_tokens, output_tokens = sum(len(ask.prompt) for ask in asks), sum(ask.output_tokens for ask in asks)
    print(f"{len(asks)} requests, {prompt_tokens} tokens in and {output_tokens} out", file=sys.stderr)
    print(f"| Widths of | Layers | Output tokens/s | transformers, batches of {BATCH} | Ratio |\n{'|---' * 5}|")
    for family in arguments.families or MODELS:
        print(compare(family, arguments.layers or MODELS[family].layers_timed, asks, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()

"""Steps that are planned before the tokens of the one before are known."""

import random
import time
from dataclasses import replace

import pytest

from sluiceway.contracts.progress import Progress
from sluiceway.engine.runner import OverlappingRunner
from sluiceway.scheduler.sequence import UNKNOWN_TOKEN
from tests.models import make_engine, make_job, outputs_of, run_jobs
from tests.servers import wait_for

LONG = {"max_tokens": 40, "ignore_eos": True}


class LateRunner(OverlappingRunner):
    """Like a device, it works from what it was told at the time, and does nothing until somebody waits."""

    def __init__(self, runner, step_seconds=0.0):
        self.runner, self.step_seconds = runner, step_seconds
        self.queue, self.drawn, self.launches = [], {}, []
        self.fed_tokens, self.ends = 0, 0.0

    def launch(self, plan):
        def copy(sequence):
            return replace(sequence, token_ids=list(sequence.token_ids), blocks=list(sequence.blocks))

        def compute():
            for sequence, _, stop, _ in copies:
                if sequence.token_ids[stop - 1] == UNKNOWN_TOKEN:
                    sequence.token_ids[stop - 1] = self.drawn[sequence.id]
                    self.fed_tokens += 1
            self.computed = copies

        copies = [span._replace(sequence=copy(span.sequence)) for span in plan]
        self.queue.append(compute)
        self.launches.append({span.sequence.lane.priority for span in plan})
        self.ends = max(self.ends, time.perf_counter()) + self.step_seconds

    def draw(self, samplings):
        def compute():
            drawn.append(self.runner.run(self.computed, samplings, lambda _: None))
            ids = [s.sequence.id for s in self.computed for _ in range(len(s.scored_positions) + s.is_sampled)]
            self.drawn = {name: getattr(each, "token_id", each) for name, each in zip(ids, drawn[0], strict=True)}

        def wait():
            while not drawn:
                self.queue.pop(0)()
            time.sleep(max(0, ends - time.perf_counter()))
            return drawn[0]

        drawn, ends = [], self.ends
        self.queue.append(compute)
        return wait


def overlapping_engine(model, **settings):
    engine = make_engine(model, **settings)
    engine.runner = LateRunner(engine.runner)
    engine.scheduler.pool.copy_block = None  # as on a GPU
    return engine


def random_job(rng):
    prompt = [10] * rng.choice([0, 16, 40]) + [rng.randrange(10, 200) for _ in range(rng.randint(1, 20))]
    options = rng.choice([{}, {"temperature": 1}, {"frequency_penalty": 2}, {"repetition_penalty": 3}])
    options |= rng.choice([{}, {"stop": "a"}, {"regex": "go: ([a-z]{1,3} and then some more to say; |[0-9], ){3}"}])
    options |= rng.choice([{}, {}, {"logprobs": 2}, {"prompt_logprobs": 1}]) | rng.choice([{}, {}, {"n": 3}])
    priority = rng.choice(["live", "normal", "bulk"])
    return make_job(prompt, rng.choice("ab"), priority, max_tokens=rng.randint(1, 50), seed=sum(prompt), **options)


@pytest.mark.parametrize("seed", range(4))
def test_tokens_are_the_same_whoever_comes_goes_or_is_preempted(tiny_model, seed):
    rng = random.Random(seed)
    jobs = [random_job(rng) for _ in range(24)]
    expected = run_jobs(make_engine(tiny_model), jobs)
    engine = overlapping_engine(tiny_model, kv_cache_tokens=224, max_sequences=5, max_step_tokens=24)
    progress, to_come = {job.id: Progress() for job in jobs}, list(jobs)
    while to_come or engine.scheduler.has_work:
        if to_come and rng.random() < 0.2:
            engine.add(to_come.pop())
        if engine.generations and rng.random() < 0.05:  # dropped with a token in flight, and taken up again
            job = rng.choice(list(engine.generations.values())).job
            engine.remove(job.id)
            engine.add(job, *(output.token_ids for output in outputs_of(progress[job.id])))
        for generation in engine.step():
            progress[generation.job.id].apply(generation.take_event())
    assert [(outputs_of(p), p.prompt_logprobs) for p in progress.values()] == [
        (outputs_of(p), p.prompt_logprobs) for p in expected
    ]
    assert engine.runner.fed_tokens > 100
    assert sum(p.preemptions for p in progress.values()) > 0
    assert engine.scheduler.pool.held_tokens == 0


def test_charges_and_cached_blocks_are_the_same(tiny_model):
    def converse(engine):
        (first,) = run_jobs(engine, [make_job([9] * 5, **LONG)])
        (second,) = run_jobs(engine, [make_job([9] * 5 + first.token_ids, **LONG)])
        return second.token_ids, second.cached_tokens, engine.totals.charged_tokens

    assert converse(overlapping_engine(tiny_model)) == converse(make_engine(tiny_model))


def test_a_job_that_runs_alone_is_never_left_in_flight(tiny_model):
    engine = overlapping_engine(tiny_model)
    suspect = engine.add(make_job(**LONG))
    suspect.set_isolated(True)
    assert engine.step() == []
    assert engine.step(alone=suspect.sequences[0]) == [suspect]
    assert engine.land() == []


def test_a_chat_waits_only_for_the_step_in_flight(deployment):
    worker, client = deployment.start_worker(), deployment.client()
    expected = client.generate("Hi", max_tokens=1).token_ids
    worker.engine.runner = runner = LateRunner(worker.gate.runner, step_seconds=0.6)
    pacing = worker.engine.scheduler.pacing
    pacing.least_seconds = lambda _: 0.55
    _bulk = client.stream("Long", priority="bulk", **LONG)  # dropping it would cancel the job
    wait_for(lambda: runner.launches)
    assert client.generate("Hi", max_tokens=1, priority="live").token_ids == expected
    assert runner.launches[0] == {"bulk"}
    assert "live" in runner.launches[1]

"""Guessing ahead changes how many steps a job takes, and nothing else."""

import random
import time

import pytest

from sluiceway.contracts.progress import Progress
from sluiceway.engine.engine import CutShort
from sluiceway.engine.grammars import Matcher
from sluiceway.engine.guesser import Guesser
from tests.engine.test_overlap import LateRunner, random_job
from tests.models import (
    TURN_END,
    ScriptedRunner,
    byte_tokenizer,
    make_engine,
    make_job,
    outputs_of,
    run_jobs,
    save_tiny_model,
)

PASSAGE = random.Random(0).sample(range(10, 250), 100)


@pytest.fixture(autouse=True)
def instant_draws(monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)


def guessing_engine(model, **settings):
    """Its costs are fixed, so that what it guesses does not depend on the clock."""
    engine = make_engine(model, **settings)
    pacing = engine.scheduler.pacing
    pacing.costs.seconds_each, pacing.learn = [0.01, 0.0002, 0.0001, 0.0, 0.0], lambda *_: None
    return engine


def guess_from(answers, rng, monkeypatch):
    """Random models seldom repeat themselves, so guesses come from the known answers, with some mistakes."""

    def guess(self, most, _):
        known = len(self._token_ids)
        answer = rng.choice([each for each in answers if each[:known] == self._token_ids])
        ahead = (answer[known:] + [50] * 3)[:most]
        return [token_id if rng.random() < 0.85 else rng.randrange(260) for token_id in ahead]

    monkeypatch.setattr(Guesser, "guess", guess)


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["llama", "llama", "llama", "gemma2", "gpt2", "mistral int8", "mixtral int4"]))
)
def test_tokens_and_logprobs_are_the_same_through_cuts_preemptions_and_resumes(tmp_path, monkeypatch, seed, kind):
    def sometimes_cut(_, share_done):
        if share_done and rng.random() < 0.05:
            raise CutShort("live")

    family, quantization, *_ = *kind.split(), "none"
    rng, model = random.Random(seed), save_tiny_model(tmp_path, family=family)
    jobs = [random_job(rng) for _ in range(24)]
    expected = run_jobs(make_engine(model, quantization=quantization, speculation=False), jobs)
    answers = [
        [*job.request.prompt, *o.token_ids] for job, p in zip(jobs, expected, strict=True) for o in outputs_of(p)
    ]
    guess_from(answers, rng, monkeypatch)
    engine = guessing_engine(model, quantization=quantization, kv_cache_tokens=160, max_sequences=5, max_step_tokens=32)
    confirm, verdicts = engine.scheduler.confirm, []
    engine.scheduler.confirm = lambda sequence: verdicts.append(confirm(sequence)) or verdicts[-1]
    progress, to_come = {job.id: Progress() for job in jobs}, list(jobs)
    while to_come or engine.scheduler.has_work:
        if to_come and rng.random() < 0.3:
            engine.add(to_come.pop())
        if engine.generations and rng.random() < 0.05:
            job = rng.choice(list(engine.generations.values())).job
            engine.remove(job.id)
            engine.add(job, *(output.token_ids for output in outputs_of(progress[job.id])))
        for generation in engine.step(sometimes_cut):
            progress[generation.job.id].apply(generation.take_event())
    assert [(outputs_of(p), p.prompt_logprobs) for p in progress.values()] == [
        (outputs_of(p), p.prompt_logprobs) for p in expected
    ]
    assert min(verdicts.count(True), verdicts.count(False)) > 50
    assert engine.totals.cut_steps
    assert any(p.preemptions for p in progress.values())
    assert engine.scheduler.pool.held_tokens == 0


def recite(engine, token_ids, **options):
    engine.runner = ScriptedRunner(token_ids)
    return run_jobs(engine, [make_job(PASSAGE, **{"max_tokens": len(token_ids)} | options)])[0]


def test_a_quotation_takes_few_steps_and_is_charged_as_ever(tiny_model):
    engine = guessing_engine(tiny_model)
    edited = [*PASSAGE[:40], 7, 8, *PASSAGE[45:]]
    assert recite(engine, edited).token_ids == edited
    assert engine.totals.steps < 20
    assert engine.totals.charged_tokens == len(PASSAGE) + len(edited)


def test_a_block_held_for_guesses_does_not_count_as_filled(tiny_model):
    engine = guessing_engine(tiny_model)
    recite(engine, PASSAGE)
    assert engine.totals.filled_slots == engine.totals.context_tokens


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_no_row_is_spent_on_what_would_follow_the_end(tiny_model, ignore_eos):
    engine, prompt = guessing_engine(tiny_model), [*PASSAGE[:20], TURN_END, *PASSAGE[20:]]
    engine.runner = ScriptedRunner(prompt)
    (progress,) = run_jobs(engine, [make_job(prompt, max_tokens=60, ignore_eos=ignore_eos)])
    assert progress.token_ids == prompt[: 60 if ignore_eos else 21]
    assert engine.totals.computed_tokens == len(prompt) + progress.output_tokens - 1


def test_slow_masks_limit_a_steps_guesses(tiny_model, monkeypatch):
    def slow_mask(matcher):
        clock[0] += 0.002
        return allowed(matcher)

    engine, clock, allowed, guesses = guessing_engine(tiny_model, live_gap_ms=50), [0.0], Matcher.allowed, []
    monkeypatch.setattr(Matcher, "allowed", slow_mask)
    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    (letter,) = byte_tokenizer().encode("x", add_special_tokens=False)
    for _ in range(2):
        engine.add(make_job([letter] * 50, regex="[xy]+", logit_bias={letter: 100}, max_tokens=30))
    while engine.scheduler.has_work:
        engine.step()
        guesses.append(engine.scheduler.planned_guesses)
    assert max(guesses) == 2


def test_guesses_stop_at_the_end_of_the_context(tiny_model):
    engine = guessing_engine(tiny_model, max_model_len=128)
    (progress,) = run_jobs(engine, [make_job([77] * 100, logit_bias={77: 100})])
    assert (progress.token_ids, progress.finish_reason) == ([77] * 28, "length")
    assert engine.totals.steps < 6
    assert engine.totals.computed_tokens == 127


@pytest.mark.parametrize("is_off", ["by the setting", "on an overlapping runner"])
def test_it_can_be_off(tiny_model, is_off):
    engine = guessing_engine(tiny_model, speculation="off" if is_off == "by the setting" else "on")
    if engine.speculates:
        engine.runner = LateRunner(engine.runner)
    run_jobs(engine, [make_job([77] * 100, logit_bias={77: 100}, max_tokens=30)])
    assert engine.totals.steps == 30


def test_kernels_whose_logits_depend_on_the_batch_do_not_guess(tiny_model):
    engine = guessing_engine(tiny_model, kernels="reference")
    run_jobs(engine, [make_job([77] * 100, logit_bias={77: 100}, max_tokens=30)])
    assert engine.totals.steps == 30


def test_a_guesser_follows_the_latest_of_the_longest_matches():
    token_ids = [1, 2, 3, 4, 50, 1, 2, 3, 4, 60, 9, 3, 4, 70, 1, 2, 3, 4]
    assert Guesser(token_ids).guess(2, 0.05) == [60, 9]
    assert Guesser([5, 0xD800, 200_000] * 9).guess(5, 0.05) == [5, 0xD800, 200_000, 5, 0xD800]
    assert Guesser([1, 2, 3]).guess(5, 0.05) == []


def test_a_guesser_backs_off_while_matches_mislead_and_comes_back():
    token_ids = list(PASSAGE)
    guesser = Guesser(token_ids)

    def guesses_along(text):
        return [token_ids.append(token_id) or len(guesser.guess(15, 0.2)) for token_id in text]

    after_the_three = guesses_along(token_id for number in range(40) for token_id in (1, 2, 3, 1000 + number))[2::4]
    assert any(after_the_three[:5])
    assert not any(after_the_three[20:])
    assert min(guesses_along(PASSAGE)[50:]) >= 10

"""Constraints, samples, logprobs and tools from client to SQL."""

import threading
from typing import Literal

import pytest
from pydantic import BaseModel

from sluiceway import InvalidRequest
from sluiceway.engine.grammar_trial import Trial
from tests.models import ScriptedRunner, byte_tokenizer, make_engine, make_job, run_jobs
from tests.servers import wait_for


class Verdict(BaseModel):
    mood: Literal["good", "bad"]
    is_sure: bool


def test_an_answer_comes_back_as_its_class(deployment):
    deployment.start_sync(), deployment.start_worker()
    client = deployment.client()
    verdict = client.generate("Hello", json_schema=Verdict).parsed
    assert isinstance(verdict, Verdict)
    assert client.generate("Hello", json_schema=Verdict, idempotency_key="k").parsed == verdict
    job = client.submit("Hello", json_schema=Verdict)
    assert job.result().parsed == job.result(timeout=5).parsed == verdict
    assert client.job(job.id).result().parsed == verdict.model_dump()
    with pytest.raises(InvalidRequest, match="json_schema: .*uniqueItems"):
        client.generate("Hello", json_schema={"uniqueItems": True})


@pytest.mark.parametrize("mishap", ["the worker leaves", "Redis forgets"])
@pytest.mark.parametrize("scores", [{}, {"logprobs": 2, "prompt_logprobs": 1}])
def test_constrained_samples_go_on_where_they_were(deployment, redis_server, tiny_model, mishap, scores):
    options = {"regex": "no|say ([a-z] and then ){12}", "n": 6, "temperature": 5, "seed": 2, **scores}
    (expected,) = run_jobs(make_engine(tiny_model), [make_job("Hello", **options)])
    assert expected.output != "no" in [sample.text for sample in expected.samples]  # one ends before the mishap
    deployment.start_sync()
    worker = deployment.start_worker(held=True)
    stream = deployment.client().stream("Hello", **options)
    worker.gate.allow(8)
    text = next(stream) + next(stream) + next(stream)
    if mishap == "Redis forgets":
        redis_server.lose_data()
    else:
        deployment.start_worker()
        worker.stopping.set()
    worker.gate.open()
    assert text + "".join(stream) == expected.output
    for result in (stream.result, deployment.client().job(deployment.row(stream.id, "completed").id).result()):
        assert [(s.parsed, s.token_ids, s.logprobs) for s in result.samples] == [
            (s.text, s.token_ids, s.logprobs) for s in expected.samples
        ]
        assert result.prompt_logprobs == expected.prompt_logprobs
    assert deployment.sql("SELECT output_tokens FROM jobs") == [(expected.output_tokens,)]


def test_a_streamed_call_is_there_before_the_answer_ends(deployment):
    token_ids = byte_tokenizer().encode('A<tool_call>{"name": "f"}</tool_call>B', add_special_tokens=False)
    deployment.start_worker().gate.runner = ScriptedRunner([*token_ids, *token_ids[-1:] * 4000])
    with deployment.client().stream("Hello", tools=[{"name": "f"}]) as stream:
        text = ""
        while len(text) < 2:
            text += next(stream)
        calls = stream.tool_calls
    assert (text[:2], [call.name for call in calls]) == ("AB", ["f"])


def test_jobs_go_on_while_a_grammar_compiles(deployment, monkeypatch):
    def overrun(trial, grammar):
        if "slow" in grammar:
            began.set()
            may_end.wait()
        return real(trial, grammar)

    began, may_end, real = threading.Event(), threading.Event(), Trial.overrun
    monkeypatch.setattr(Trial, "overrun", overrun)
    deployment.start_worker()
    deployment.callback(may_end.set)
    client = deployment.client()
    slow = client.stream("Hello", choices=["slow"])
    wait_for(began.is_set)
    assert client.generate("Hello", max_tokens=3, ignore_eos=True, timeout=20).usage.output_tokens == 3
    assert client.generate("Hello", choices=["quick"], timeout=20).text == "quick"
    may_end.set()
    assert "".join(slow) == "slow"


def test_quick_steps_share_an_event_but_the_first_token_goes_alone(deployment):
    worker = deployment.start_worker(speculation=False)
    worker.engine.scheduler.pacing.hold_seconds = 600
    worker.engine.runner = ScriptedRunner(byte_tokenizer().encode("a" * 40, add_special_tokens=False))
    assert "".join(deployment.client().stream("Hello", max_tokens=34)) == "a" * 34
    with deployment.redis() as redis:
        (job,) = redis.keys("*:job:*")
        assert redis.hget(job, "events") == "4"  # the first, two of sixteen tokens, and the last


def test_a_stream_below_live_keeps_a_slower_beat_and_loses_nothing(deployment):
    worker = deployment.start_worker(speculation=False)
    worker.engine.scheduler.pacing.hold_seconds = 600
    worker.engine.runner = ScriptedRunner(byte_tokenizer().encode("a" * 40, add_special_tokens=False))
    client = deployment.client()
    client.generate("Hello", max_tokens=1)  # the first beat and the first checkpoint
    stream = client.stream("Hello", max_tokens=100, priority="normal")
    assert "".join(stream) == "a" * 100
    with deployment.redis() as redis:
        (job,) = redis.keys(f"*:job:{stream.id}")
        assert int(redis.hget(job, "events")) in (5, 6)  # the first, three chunks, the last, perhaps a checkpoint

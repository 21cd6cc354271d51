"""What becomes of a job: the events a worker writes, their running total, and the result a caller gets."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from sluiceway.contracts.errors import InvalidRequest, JobCancelled, JobExpired, JobFailed
from sluiceway.contracts.job import Job
from sluiceway.contracts.outputs import FinishReason, Output, Sample, TokenLogprob, extended
from sluiceway.contracts.request import Request
from sluiceway.contracts.tools import ToolCall

FinalStatus = Literal["completed", "failed", "cancelled", "expired"]
Status = Literal["queued", "running", FinalStatus]
ErrorCode = Literal["invalid_request", "internal", "crash"]

UNFINISHED: tuple[Status, ...] = ("queued", "running")


class Usage(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Result(Sample):
    """The first answer, with all of them in `samples`."""

    id: str
    model: str
    usage: Usage
    prompt_logprobs: list[TokenLogprob] | None = None
    samples: list[Sample] = Field(repr=False)


@dataclass(slots=True)
class Event:
    """One entry of a job's token stream. What was written adds up, as do preemptions; any other field replaces.

    There is one for every token, so it is a plain dataclass, which is several times cheaper than a model.
    """

    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    preemptions: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    model_revision: str | None = None
    status: FinalStatus | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_code: ErrorCode | None = None
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    tool_calls: list[ToolCall] | None = None
    samples: list[Output] | None = None  # with `n` above 1, all that is written comes here

    def to_json(self) -> str:
        return _EVENT.serializer.to_json(self, exclude_defaults=True).decode()

    @staticmethod
    def from_json(text: str) -> "Event":
        return _EVENT.validate_json(text)


_EVENT = TypeAdapter(Event)


class Progress(BaseModel):
    """With `n` above 1, `samples` holds every answer, and the other fields repeat the first."""

    status: Status = "queued"
    output: str = ""
    token_ids: list[int] = []
    preemptions: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_code: ErrorCode | None = None
    model_revision: str | None = None
    attempts: int = 0
    worker: str | None = None
    started_at: datetime | None = None
    first_token_at: datetime | None = None
    finished_at: datetime | None = None
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    tool_calls: list[ToolCall] | None = None
    samples: list[Output] | None = None

    @property
    def has_ended(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def output_tokens(self) -> int:
        return sum(len(sample.token_ids) for sample in self.samples) if self.samples else len(self.token_ids)

    def apply(self, event: Event) -> None:
        self.token_ids.extend(event.token_ids)
        self.output += event.text
        if event.logprobs or event.tool_calls:
            self.logprobs = extended(self.logprobs, event.logprobs)
            self.tool_calls = extended(self.tool_calls, event.tool_calls)
        if event.samples:
            self._extend_samples(event.samples)
        if event.preemptions:
            self.preemptions += event.preemptions
        if event.prompt_tokens is not None:
            self.prompt_tokens, self.cached_tokens = event.prompt_tokens, event.cached_tokens
            self.model_revision, self.prompt_logprobs = event.model_revision, event.prompt_logprobs
        if event.status is not None:
            self.status, self.finish_reason = event.status, event.finish_reason
            self.error, self.error_code = event.error, event.error_code

    def as_event(self) -> Event:
        """All the tokens so far, for a successor to go on from."""
        event = Event([], "", self.preemptions, self.prompt_tokens, self.cached_tokens, self.model_revision)
        event.prompt_logprobs, event.samples = self.prompt_logprobs, self.samples
        if not self.samples:
            event.token_ids, event.text = self.token_ids, self.output
            event.logprobs, event.tool_calls = self.logprobs, self.tool_calls
        return event

    def result(self, job_id: str, model: str | None, request: Request, answer_class: type[BaseModel] | None) -> Result:
        """Of a job that completed."""
        first: dict[str, Any] = {"text": self.output, "token_ids": self.token_ids, "finish_reason": self.finish_reason}
        first |= {"logprobs": self.logprobs, "tool_calls": self.tool_calls}
        outputs = map(vars, self.samples) if self.samples else [first]
        samples = [_finished(output, request, answer_class) for output in outputs]
        usage = {**vars(self), "output_tokens": self.output_tokens}
        whole = {"id": job_id, "model": model, "usage": usage, "prompt_logprobs": self.prompt_logprobs}
        return Result.model_validate({**samples[0], **whole, "samples": samples})

    def _extend_samples(self, pieces: list[Output]) -> None:
        samples = self.samples = self.samples or []
        for piece in pieces:
            samples += [Output(index=index) for index in range(len(samples), piece.index + 1)]
            samples[piece.index].extend(piece)
        first = samples[0]
        self.output, self.token_ids = first.text, first.token_ids
        self.logprobs, self.tool_calls = first.logprobs, first.tool_calls


class Record(BaseModel):
    """A job and how far it has come: one row of `jobs`."""

    job: Job
    progress: Progress

    def result(self, answer_class: type[BaseModel] | None = None) -> Result:
        """The result of a job that has ended, or the error that ended it. A stored job does not know its class."""
        job, progress = self.job, self.progress
        if progress.status == "cancelled":
            raise JobCancelled(f"Job {job.id} was cancelled.")
        if progress.status == "expired":
            raise JobExpired(f"Job {job.id} was not started within its max_wait of {job.max_wait:g} s.")
        if progress.status != "completed":
            raise (InvalidRequest if progress.error_code == "invalid_request" else JobFailed)(progress.error)
        return progress.result(job.id, job.model, job.request, answer_class)


def _finished(output: dict[str, Any], request: Request, answer_class: type[BaseModel] | None) -> dict[str, Any]:
    parsed = _parse(output["text"], request, answer_class) if output["finish_reason"] == "stop" else None
    return {**output, "parsed": parsed, "tool_calls": output["tool_calls"] or []}


def _parse(text: str, request: Request, answer_class: type[BaseModel] | None) -> Any:
    if request.json_schema is None:
        return text if request.choices or request.regex else None
    answer_class = answer_class or request.answer_class
    try:
        return answer_class.model_validate_json(text) if answer_class else json.loads(text)
    except (ValueError, RecursionError):  # a class can have validators that no schema states
        return None

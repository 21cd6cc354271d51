"""The whole deployment's metrics, for Prometheus. Every gateway gives the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sluiceway.contracts.job import PRIORITIES, Priority
from sluiceway.contracts.meters import BOUNDS, Count, Wait
from sluiceway.contracts.overview import ModelView, Overview
from sluiceway.contracts.progress import FinalStatus
from sluiceway.contracts.workers import WorkerInfo

PREFIX = "sluiceway_"
COUNTS: dict[Count, str] = {
    "prompt_tokens": "Tokens of prompts, cached or not.",
    "cached_tokens": "Tokens of prompts that were found in the prefix cache.",
    "output_tokens": "Tokens generated.",
    "preemptions": "Times that a running job gave way to another.",
}
WAITS: dict[Wait, str] = {
    "queue": "From a job's submission until a worker first took it.",
    "first_token": "From a job's submission until its first token.",
    "token_gap": "Between the pieces of a streamed job.",
}
BACKLOGS: dict[str, tuple[str, Callable[[ModelView, Priority], float]]] = {
    "backlog_jobs": ("Jobs and batch rows that wait, in Redis or SQL.", lambda m, p: m.backlog[p].jobs),
    "backlog_tokens": ("An estimate of their prompt and output tokens.", lambda m, p: m.backlog[p].tokens),
    "limited_tokens": ("The part of that which tenants' own limits hold back.", lambda m, p: m.limited[p].tokens),
}
WORKER_GAUGES: dict[str, tuple[str, Callable[[WorkerInfo], float | None]]] = {
    "worker_jobs": ("Jobs that the worker holds.", lambda w: w.held_jobs),
    "worker_slots": ("Sequences that it can run at once.", lambda w: w.max_sequences),
    "worker_kv_used_tokens": ("KV cache that its running jobs hold.", lambda w: w.held_kv_tokens),
    "worker_kv_tokens": ("The size of its KV cache.", lambda w: w.kv_cache_tokens),
}
WORKER_COUNTERS: dict[str, tuple[str, Callable[[WorkerInfo], float | None]]] = {
    "worker_steps": ("Forward passes.", lambda w: w.totals.steps),
    "worker_step_sequences": ("Sequences in them. Divide by steps for the batch size.", lambda w: w.totals.sequences),
}


def exposition(overview: Overview) -> bytes:
    return generate_latest(_Families(overview))


@dataclass
class _Families(Collector):
    overview: Overview

    def collect(self) -> Iterator[Metric]:
        overview = self.overview
        up = GaugeMetricFamily(PREFIX + "up", "Whether this part answers.", labels=["part"])
        parts = {"redis": overview.has_redis, "database": overview.has_database}
        for part, is_up in (parts | ({"sync": overview.has_sync} if overview.has_database else {})).items():
            if is_up is not None:
                up.add_metric([part], is_up)
        yield up
        yield from _state(overview.models)
        yield from _work([model for model in overview.models if model.workers or model.meters])
        yield from _workers([worker for model in overview.models for worker in model.workers])


def _state(models: list[ModelView]) -> Iterator[Metric]:
    for name, (meaning, read) in BACKLOGS.items():
        family = GaugeMetricFamily(PREFIX + name, meaning, labels=["model", "priority"])
        for model in models:
            for priority in PRIORITIES:
                family.add_metric([model.name, priority], read(model, priority))
        yield family
    workers = GaugeMetricFamily(PREFIX + "workers", "Workers, loading or ready.", labels=["model", "state"])
    unsynced = GaugeMetricFamily(PREFIX + "unsynced_changes", "Changes that SQL has yet to learn.", labels=["model"])
    for model in models:
        unsynced.add_metric([model.name], model.unsynced_changes)
        for state in ("loading", "ready"):
            workers.add_metric([model.name, state], sum(worker.state == state for worker in model.workers))
    yield from (workers, unsynced)


def _work(models: list[ModelView]) -> Iterator[Metric]:
    labels = ["model", "priority"]
    jobs = CounterMetricFamily(PREFIX + "jobs", "Jobs and batch rows that have ended.", labels=[*labels, "status"])
    counts = {name: CounterMetricFamily(PREFIX + name, meaning, labels=labels) for name, meaning in COUNTS.items()}
    waits = {
        name: HistogramMetricFamily(f"{PREFIX}{name}_seconds", text, labels=labels) for name, text in WAITS.items()
    }
    bounds = [*map(floatToGoString, BOUNDS), "+Inf"]
    for model in models:
        for priority in PRIORITIES:
            meters, values = model.meters, [model.name, priority]
            for status in get_args(FinalStatus):
                jobs.add_metric([*values, status], meters.total("jobs", [priority], status))
            for name, counter in counts.items():
                counter.add_metric(values, meters.total(name, [priority]))
            for wait, histogram in waits.items():
                buckets = list(zip(bounds, meters.up_to_each_bound(wait, priority), strict=True))
                histogram.add_metric(values, buckets, meters.total(wait, [priority], "sum"))
    yield from (jobs, *counts.values(), *waits.values())


def _workers(workers: list[WorkerInfo]) -> Iterator[Metric]:
    for kind, readers in ((GaugeMetricFamily, WORKER_GAUGES), (CounterMetricFamily, WORKER_COUNTERS)):
        for name, (meaning, read) in readers.items():
            family = kind(PREFIX + name, meaning, labels=["model", "worker"])
            for worker in workers:
                family.add_metric([worker.model, worker.id], read(worker) or 0)
            yield family

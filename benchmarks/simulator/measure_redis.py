"""Measures the Redis CPU of a job from enqueue to settle, and of a step's exchange, on a private server.

Usage: python -m benchmarks.simulator.measure_redis
"""

import asyncio
import random
from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager

import redis

from benchmarks.overhead import cpu_seconds
from benchmarks.service import MODEL, print_table
from benchmarks.traffic import random_prompt
from sluiceway.broker.broker import Broker
from sluiceway.broker.leases import Leases
from sluiceway.contracts.job import Job
from sluiceway.contracts.progress import Event
from sluiceway.contracts.settings import Settings
from sluiceway.contracts.workers import WorkerInfo
from sluiceway.workers.outbox import CHECKPOINT_TOKENS
from sluiceway.workers.sync import CHANGES_AT_ONCE
from tests.servers import RedisServer

JOBS, PROMPT_TOKENS, OUTPUT_TOKENS, EXCHANGES = 2000, 1150, 210, 2000


async def measure(server: RedisServer, observer: redis.Redis, is_streamed: bool) -> dict[str, str]:
    """Each job has a tenant of its own, as nearly all do in a fleet with thousands of them."""
    settings, rng = Settings(redis_url=server.url), random.Random(0)
    priority = "live" if is_streamed else "bulk"
    requests = [{"prompt": random_prompt(rng, PROMPT_TOKENS)} for _ in range(JOBS)]
    jobs = [Job.checked(r, tenant=f"t{n}", priority=priority, streamed=is_streamed) for n, r in enumerate(requests)]
    spent: dict[str, float] = {}

    @contextmanager
    def timed(name: str, times: int = JOBS) -> Iterator[None]:
        before = cpu_seconds(observer)
        yield
        spent[name] = (cpu_seconds(observer) - before) / times * 1e6

    async with aclosing(Broker(settings)) as broker:
        with closing(Leases(settings, WorkerInfo(id="worker", model=MODEL))) as leases:
            with timed("A job: enqueue"):
                for job in jobs:
                    await broker.offer(MODEL, job)
            with timed("A step: an exchange with nothing to write", EXCHANGES):
                for _ in range(EXCHANGES):
                    leases.exchange({})
            with timed("A job: claim"):
                for job in jobs:
                    leases.claim(job.lane)
            # Tokens are priced apart, but sync reads every event back, so they have to be there.
            chunk = 1 if is_streamed else CHECKPOINT_TOKENS
            for _ in range(OUTPUT_TOKENS // chunk):
                for job in jobs:
                    leases.write(job.id, Event([1000] * chunk, " word" * chunk))
                leases.exchange({})
            with timed("A job: end"):
                for job in jobs:
                    leases.write(job.id, Event(status="completed", finish_reason="length"))
                leases.exchange({})
        with timed("A job: read for SQL and settle"):
            while (changes := await broker.changes(MODEL, CHANGES_AT_ONCE)).entries:
                await broker.settle(changes)
    return {f"{name}, µs": f"{microseconds:.0f}" for name, microseconds in spent.items()}


def main() -> None:
    columns = {}
    for name, is_streamed in {"Streamed": True, "Bulk": False}.items():
        with RedisServer() as server, redis.Redis.from_url(server.url) as observer:
            columns[name] = asyncio.run(measure(server, observer, is_streamed))
    print_table(columns)


if __name__ == "__main__":
    main()

"""Keeps Redis and SQL in step: results go to SQL, and jobs that only SQL holds go to Redis.

Every write is safe to repeat, so any number of these may run.
"""

import asyncio
import gc
import logging
import threading
import time
from collections import defaultdict
from datetime import UTC, datetime

from sluiceway.broker.broker import Broker
from sluiceway.client.pairing import check_pair, check_redis
from sluiceway.contracts.errors import RowRejected, Unavailable, UnreadableJob
from sluiceway.contracts.progress import Record
from sluiceway.contracts.settings import Settings
from sluiceway.contracts.tenants import Tenant
from sluiceway.contracts.workers import implied_model
from sluiceway.db.database import Database
from sluiceway.db.jobs import JobStore, Unfinished
from sluiceway.db.tenants import TenantStore
from sluiceway.workers.feeder import Feeder
from sluiceway.workers.outage import Outage

# Each look takes a millisecond or more from the kernels of a worker on the same cores, so only batches get quick ones.
POLL_SECONDS, BATCH_POLL_SECONDS = 0.5, 0.1
FEED_SECONDS, FEED_BATCHES_SECONDS = 1.0, 0.2
ALIVE_SECONDS = 10
RETRY_REJECTED_SECONDS = 60
CHANGES_AT_ONCE = 256
FEED_AT_ONCE = 1000

log = logging.getLogger(__name__)


class Sync:
    def __init__(self, settings: Settings) -> None:
        self._broker = Broker(settings)
        self._database = Database(settings)
        self._jobs = JobStore(self._database)
        self._tenants = TenantStore(self._database)
        self._feeder = Feeder(self._broker, self._database)
        self._next_retry = 0.0
        self._known_tenants: list[Tenant] = []
        self._fed_up_to: Unfinished | None = None

    async def run(self, stop: threading.Event) -> None:
        """Raises if a store is not there at the start; later, waits for it to come back."""
        try:
            await check_redis(self._broker)
            await check_pair(self._broker, self._database)
            log.info("Sync is running")
            gc.freeze()  # or each full collection would walk all of SQLAlchemy
            # Each part goes on when only another is refused, as by a Redis that is full.
            outage, feed_outage, batch_outage, next_feed, next_batch_feed = Outage(), Outage(), Outage(), 0.0, 0.0
            while not stop.is_set():
                is_behind = False
                if time.monotonic() >= next_feed:
                    with feed_outage.tolerated():
                        is_behind = await self.feed()
                    next_feed = time.monotonic() + (0 if is_behind else FEED_SECONDS)
                if time.monotonic() >= next_batch_feed and not feed_outage.is_on:
                    next_batch_feed = time.monotonic() + FEED_BATCHES_SECONDS
                    with batch_outage.tolerated():
                        await self._feeder.feed()
                with outage.tolerated():
                    is_behind |= await self.collect()
                if not is_behind:
                    await asyncio.sleep(BATCH_POLL_SECONDS if self._feeder.is_feeding else POLL_SECONDS)
            with outage.tolerated():
                while await self.collect():
                    pass
        finally:
            await self.close()

    async def close(self) -> None:
        await self._broker.aclose()
        self._database.close()

    async def collect(self) -> bool:
        """Writes changes to SQL. Returns whether more are waiting."""
        is_behind, is_time_to_retry = False, time.monotonic() >= self._next_retry
        if is_time_to_retry:
            self._next_retry = time.monotonic() + RETRY_REJECTED_SECONDS
        for model in await self._broker.models():
            if is_time_to_retry:
                await self._broker.retry_rejected(model)
            changes = await self._broker.changes(model, CHANGES_AT_ONCE)
            rejected: list[str] = []
            unwanted = self._save(changes.records, rejected)
            for record in changes.records:
                if record.job.id in unwanted and not record.progress.has_ended:
                    await self._broker.cancel(model, record.job.id)  # its canceller did not reach Redis
            for error in changes.unreadable:
                log.error("%s. It stays in Redis, and will be offered again.", error)
                rejected.append(error.job_id)
            if changes.entries:
                await self._broker.settle(changes, rejected)
            is_behind |= len(changes.entries) == CHANGES_AT_ONCE
        return is_behind

    async def feed(self) -> bool:
        """Checks the next page of unfinished jobs, and queues those that Redis lacks. Returns whether it lacked any."""
        try:
            await check_pair(self._broker, self._database)
            self._known_tenants = self._tenants.all()
        except Unavailable:
            if self._known_tenants:  # limits must return to an empty Redis even while SQL is down
                await self._broker.mirror_tenants(self._known_tenants)
            raise
        await self._broker.mirror_tenants(self._known_tenants)
        await self._broker.announce_sync(ALIVE_SECONDS)
        page = self._jobs.unfinished(self._fed_up_to, FEED_AT_ONCE)
        is_all = self._fed_up_to is None and len(page) < FEED_AT_ONCE
        self._fed_up_to = page[-1] if len(page) == FEED_AT_ONCE else None
        if not is_all:  # a job that has just missed Redis must not wait for a pass over somebody's backlog
            page += self._jobs.newest_unfinished(FEED_AT_ONCE)

        by_model: defaultdict[str | None, list[str]] = defaultdict(list)
        for job in page:
            waited_seconds = (datetime.now(UTC) - job.submitted_at).total_seconds()
            if job.model is None and job.max_wait and waited_seconds > job.max_wait:
                self._jobs.end(job.id, "expired")  # Redis never had it
            else:
                by_model[job.model].append(job.id)
        if None in by_model and (implied := implied_model(await self._broker.workers())):
            self._jobs.assign_model(by_model[None], implied)
            by_model[implied] += by_model[None]

        missing = set[str]().union(
            *[await self._broker.missing(model, ids) for model, ids in by_model.items() if model]
        )
        try:
            records = self._jobs.get(list(missing)).values() if missing else ()
        except UnreadableJob as error:
            return self._jobs.end(error.job_id, "failed", str(error))
        for record in sorted(records, key=lambda record: record.job.submitted_at):
            if record.job.model and not record.progress.has_ended:
                # A job that had started has done its waiting.
                job_to_queue = (
                    record.job.model_copy(update={"max_wait": None}) if record.progress.started_at else record.job
                )
                await self._broker.enqueue(record.job.model, job_to_queue)
        return bool(missing)

    def _save(self, records: list[Record], rejected: list[str]) -> set[str]:
        """Halves the records that SQL rejects until it finds those to blame, and adds them to `rejected`."""
        try:
            return self._jobs.save(records)
        except RowRejected as error:
            if half := len(records) // 2:
                return self._save(records[:half], rejected) | self._save(records[half:], rejected)
            log.error("Job %s stays in Redis, and will be offered again. %s", records[0].job.id, error)
            rejected.append(records[0].job.id)
            return set()

"""Keeps a window of each batch's rows in Redis. It only ever adds what is missing, which also repairs any loss."""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from sluiceway.broker.broker import Broker
from sluiceway.contracts.batch import ACTIVE, Batch
from sluiceway.contracts.errors import BatchNotFound, InvalidRequest
from sluiceway.contracts.workers import WorkerInfo, model_to_use
from sluiceway.db.batch_rows import BatchRowStore, rows_within
from sluiceway.db.batches import BatchStore
from sluiceway.db.database import Database

# A window holds twice the workers' slots, and this many times the rows that ended since the last look.
LOOKS_AHEAD = 4
MOST_ROWS, MOST_CHARACTERS = 8192, 64 * 2**20
BATCHES_AT_ONCE = 8  # of one tenant, model and priority; later ones wait their turn
IDLE_AFTER = timedelta(seconds=5)


class Feeder:
    def __init__(self, broker: Broker, database: Database) -> None:
        self._broker = broker
        self._batches = BatchStore(database)
        self._rows = BatchRowStore(database)
        self._finished: dict[str, int] = {}

    @property
    def is_feeding(self) -> bool:
        """Whether any batch could run at the last look."""
        return bool(self._finished)

    async def feed(self) -> None:
        # Redis is read first, so that a batch which another sync has just begun to feed is known here.
        fed = {model: await self._broker.fed_batches(model) for model in await self._broker.models()}
        batches, now = self._batches.unfinished(), datetime.now(UTC)
        runnable = [batch for batch in batches if batch.status in ACTIVE and not batch.timetable.obstacle(now)]
        workers = await self._broker.workers() if runnable else []
        feeding, turns = set(), Counter[object]()
        for batch in runnable:
            with suppress(BatchNotFound):
                held = fed.get(batch.model or "", {}).get(batch.id, 0)
                if held and batch.model and not batch.weights:  # resumed on other weights than those rows wait for
                    await self._broker.recall(batch.model, batch.id, also_running=True)
                if (slots := self._prepare(batch, workers, turns)) and batch.model:
                    feeding.add(batch.id)
                    await self._top_up(batch.model, batch, slots, held)
        self._finished = {batch.id: batch.finished for batch in runnable}

        resting = {b.id for b in batches if b.status != "importing" and not b.needs_closing_out(now)}
        for model, counts in fed.items():
            for batch_id in counts.keys() - feeding:
                await self._broker.recall(model, batch_id, also_running=batch_id not in resting)

    def _prepare(self, batch: Batch, workers: list[WorkerInfo], turns: Counter[object]) -> int:
        """Pins its model and weights, or notes why it cannot run. Returns the slots of the workers that may run it."""
        model, weights, note, usable = batch.model, batch.weights, None, []
        try:
            model = model or model_to_use(workers)
        except InvalidRequest:
            note = "it names no model, and several are served"
        if ready := [worker for worker in workers if worker.model == model and worker.state == "ready"]:
            weights = weights or ready[0].weights
            if not (usable := [worker for worker in ready if worker.weights == weights]):
                note = f"{model} is now served with other weights; restore the old, or resume with other_weights"
            elif turns[model, batch.lane] >= BATCHES_AT_ONCE:
                note, usable = f"waiting its turn behind {BATCHES_AT_ONCE} older batches", []
            else:
                turns[model, batch.lane] += 1
        else:
            note = note or f"waiting for a worker of {model or 'any model'}"
        if (model, weights, note) != (batch.model, batch.weights, batch.note):
            with self._batches.editing(batch.id) as (_, stored):
                stored.model, stored.weights, stored.note = stored.model or model, stored.weights or weights, note
            batch.model, batch.weights = stored.model, stored.weights
        return sum(worker.max_sequences or 1 for worker in usable)

    async def _top_up(self, model: str, batch: Batch, slots: int, held: int) -> None:
        lately = max(0, batch.finished - self._finished.get(batch.id, batch.finished))
        window = rows_within(batch, MOST_CHARACTERS, min(2 * slots + LOOKS_AHEAD * lately, max(MOST_ROWS, 2 * slots)))
        if held >= min(window, batch.pending):
            return
        ids = self._rows.next_to_run(batch.id, window)
        missing = await self._broker.missing(model, ids)
        rows = self._rows.jobs_to_run(batch, [job_id for job_id in ids if job_id in missing][: window - held])
        now = datetime.now(UTC)
        was_idle = not held and now - (batch.progressed_at or now - IDLE_AFTER) >= IDLE_AFTER
        if rows and (was_idle or not batch.started_at):
            with self._batches.editing(batch.id) as (_, stored):
                stored.progressed_at = now  # time spent waiting is no part of its rate
                stored.started_at = stored.started_at or now
                stored.status = "running" if stored.status == "queued" else stored.status
        await self._broker.feed(model, batch, rows)

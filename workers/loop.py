"""A worker's turn: one exchange with Redis, any claims, and one step of the engine.

On a GPU all of this happens while the step before still runs. Quick steps share one exchange.
"""

import threading
import time
from contextlib import suppress

from sluiceway.broker.leases import Leases
from sluiceway.contracts.errors import Unavailable
from sluiceway.contracts.tenants import Charge
from sluiceway.engine.engine import CutShort, Engine
from sluiceway.engine.generation import Generation
from sluiceway.scheduler.sequence import Sequence, StepPlan
from sluiceway.workers.heartbeat import Heartbeat
from sluiceway.workers.intake import Intake
from sluiceway.workers.outage import RETRY_SECONDS, Outage
from sluiceway.workers.outbox import CHECKPOINT_TOKENS, Outbox

IDLE_WAIT_SECONDS = 0.25
BRIEF_WAIT_SECONDS = 0.01  # for a job that prefers another worker, or is being tokenised
LOOK_UP_SECONDS = 0.005  # how often a step looks for a more urgent job


class WorkerLoop:
    def __init__(self, engine: Engine, leases: Leases, heartbeat: Heartbeat, stop: threading.Event) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._leases = leases
        self._intake = Intake(engine, leases)
        self._outbox = Outbox(engine)
        self._heartbeat = heartbeat
        self._stop = stop
        self._ran_alone = False
        self._next_look_up = 0.0

    def run(self) -> None:
        outage = Outage()
        while not self._stop.is_set():
            self._heartbeat.note_turn()
            with outage.tolerated():
                self.turn()
            if outage.is_on:
                self._stop.wait(RETRY_SECONDS)
        for generation in self._outbox.take_all():
            self._report(generation)
        with outage.tolerated():
            self._exchange(None)

    def turn(self) -> None:
        has_arrivals = bool(self._leases.arrivals())  # read even so, since the exchange tells of them
        if self._outbox.may_wait and not (has_arrivals or self._scheduler.next_claim(self._scheduler.shares.backlog)):
            self._step_in_time()
            return
        self._report_those_due()
        suspect_id, alone = self._next_to_run_alone()
        if alone:  # a crash must not be put down to it while others are still in flight
            self._outbox.note_step(self._engine.land(), 0.0)
            self._report_those_due()
        self._exchange(suspect_id)
        if alone:
            if suspect_id in self._engine.generations:
                self._step(alone, time.monotonic())
            return
        had_backlog = bool(self._scheduler.shares.backlog)
        if not self._intake.take_what_could_start():
            return
        if self._scheduler.has_work:
            if not (self._intake.suspects or self._intake.is_busy):
                self._outbox.hold()
            self._step_in_time()
        elif not self._leases.has_unsent_writes:
            self._leases.arrivals(BRIEF_WAIT_SECONDS if had_backlog or self._intake.is_busy else IDLE_WAIT_SECONDS)

    def _next_to_run_alone(self) -> tuple[str, Sequence] | tuple[None, None]:
        """Isolated jobs get every other step, so that a crash names its cause and the rest keep moving."""
        suspects = self._intake.suspects
        sequences = ((job_id, s) for job_id in suspects for s in self._engine.generations[job_id].sequences)
        ready = [(job_id, s) for job_id, s in sequences if s.is_isolated and s in self._scheduler.residents.running]
        self._ran_alone = bool(ready) and not self._ran_alone
        if not self._ran_alone:
            return None, None
        job_id, alone = min(ready, key=lambda each: each[1].lane.rank)
        suspects[job_id] = suspects.pop(job_id)  # to the back, so that they take turns
        return job_id, alone

    def _exchange(self, alone_job_id: str | None) -> None:
        shares, leases = self._scheduler.shares, self._leases
        charges = dict.fromkeys(self._scheduler.residents.lane_sizes, Charge()) | shares.take_charges()
        for job_id in leases.exchange(charges, alone_job_id):
            self._intake.drop(job_id)
        shares.observe(leases.standings)
        self._engine.describe_in(leases.info)
        if any(standing.is_over_rate for standing in leases.standings.values()):
            self._give_back_jobs_over_their_rate()

    def _give_back_jobs_over_their_rate(self) -> None:
        """They wait in the queue and hold no slot. One that has hardly begun goes on, or starting would be wasted."""
        over = {lane for lane, standing in self._leases.standings.items() if standing.is_over_rate}
        for job_id, generation in list(self._engine.generations.items()):
            if generation.job.lane in over and generation.has_earned_its_start:
                self._leases.write(job_id, generation.take_event() if generation.unreported_tokens else None, "return")
                self._intake.drop(job_id)

    def _step_in_time(self) -> None:
        """A step that is queued cannot be changed, so it is planned late, with the jobs that have come by then."""
        started = time.monotonic()
        if (spare_seconds := self._engine.spare_seconds) and self._leases.arrivals(spare_seconds):
            self._outbox.hurry()
        else:
            self._step(None, started)

    def _step(self, alone: Sequence | None, started: float) -> None:
        self._next_look_up = time.monotonic() + LOOK_UP_SECONDS
        advanced = self._engine.step(alone=alone) if alone else self._engine.step(self._look_up)
        self._outbox.note_step(advanced, time.monotonic() - started)

    def _report_those_due(self) -> None:
        for generation in self._outbox.take_due():
            self._report(generation)

    def _look_up(self, plan: StepPlan, share_done: float) -> None:
        """Drops the step for a job that should not wait for it. The claim comes first, so only one worker does."""
        if (now := time.monotonic()) < self._next_look_up:
            return
        self._next_look_up = now + LOOK_UP_SECONDS
        if self._stop.is_set():
            raise CutShort("live")
        for lane in self._leases.arrivals():
            self._outbox.hurry()
            if self._scheduler.should_cut_for(lane, plan, share_done) and not self._leases.has_unsent_writes:
                with suppress(Unavailable):  # the next exchange reports it
                    if self._intake.take(lane):
                        raise CutShort(lane.priority)

    def _report(self, generation: Generation) -> None:
        job_id, suspects = generation.job.id, self._intake.suspects
        # A chunk further on than where it came from, a job is past the place where it may have crashed.
        output_tokens = generation.reported_tokens + generation.unreported_tokens
        is_cleared = job_id in suspects and (
            generation.has_ended or output_tokens > suspects[job_id] + CHECKPOINT_TOKENS
        )
        if is_cleared:
            del suspects[job_id]
            generation.set_isolated(False)
        self._leases.write(job_id, generation.take_event(), "clear" if is_cleared else "append")

"""When jobs' new tokens go to Redis. An event costs the worker, Redis and the reader about the same whatever its size,
and on a CPU that time is taken from the kernels. So tokens wait for as long as their job can afford.
"""

import time

from sluiceway.engine.engine import Engine
from sluiceway.engine.generation import Generation

# Every job reports at least this often, which is the most that a crash can cost it.
CHECKPOINT_TOKENS, CHECKPOINT_SECONDS = 32, 2.0
STEPS_IN_AN_EXCHANGE = 16  # at most, since only an exchange finds that a tenant is over its rate
HOLDS_BELOW_LIVE = 4  # a stream with no gap target waits this many times as long as a live one


class Outbox:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ended: list[Generation] = []
        self._last_beat = self._next_checkpoint = 0.0  # for streams below `live`, and for jobs that nobody streams
        self._hold_until, self._steps_held, self._step_seconds = 0.0, 0, 0.0

    @property
    def may_wait(self) -> bool:
        """Whether another step may run before the next exchange."""
        return self._steps_held < STEPS_IN_AN_EXCHANGE and time.monotonic() + self._step_seconds < self._hold_until

    @property
    def _next_beat(self) -> float:
        return self._last_beat + HOLDS_BELOW_LIVE * self._engine.scheduler.pacing.hold_seconds

    def hold(self) -> None:
        """Lets the steps from here on share an exchange."""
        scheduler = self._engine.scheduler
        has_live = any(lane.priority == "live" for lane in scheduler.residents.lane_sizes)
        self._hold_until = time.monotonic() + scheduler.pacing.hold_seconds if has_live else self._next_beat
        self._steps_held = 0

    def hurry(self) -> None:
        self._hold_until = 0.0

    def note_step(self, advanced: list[Generation], seconds: float) -> None:
        self._steps_held, self._step_seconds = self._steps_held + 1, seconds
        self._ended += [generation for generation in advanced if generation.has_ended]
        if self._ended or not advanced or any(map(_cannot_wait, advanced)):
            self.hurry()

    def take_due(self) -> list[Generation]:
        """Those that cannot wait for another step. Jobs of a kind keep one beat, so that their readers wake once."""
        self.hurry()
        now = time.monotonic()
        is_beat, is_checkpoint = now + self._step_seconds >= self._next_beat, now >= self._next_checkpoint
        if is_beat:
            self._last_beat = now
        if is_checkpoint:
            self._next_checkpoint = now + CHECKPOINT_SECONDS
            return self.take_all()
        return [
            generation
            for generation in self.take_all()
            if (generation.job.streamed and (is_beat or generation.job.priority == "live")) or _cannot_wait(generation)
        ]

    def take_all(self) -> list[Generation]:
        ended, self._ended = self._ended, []
        return ended + [generation for generation in self._engine.generations.values() if generation.unreported_tokens]


def _cannot_wait(generation: Generation) -> bool:
    """An end makes room for another job. A first token is waited for, or at least timed, except in a batch."""
    is_first = not (generation.reported_tokens or generation.job.batch_id)
    return generation.has_ended or is_first or generation.unreported_tokens >= CHECKPOINT_TOKENS

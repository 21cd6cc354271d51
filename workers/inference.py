"""An inference worker's life: check the stores, load the model, serve, and hand the jobs back."""

import asyncio
import gc
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from sluiceway.client.stores import check_stores
from sluiceway.contracts.errors import Unavailable
from sluiceway.contracts.settings import DEFAULT_MODEL, Settings
from sluiceway.contracts.workers import WorkerInfo
from sluiceway.workers.heartbeat import Heartbeat
from sluiceway.workers.observing import ObservedLeases

if TYPE_CHECKING:
    from sluiceway.engine.engine import Engine

log = logging.getLogger(__name__)


def load_engine(settings: Settings) -> "Engine":
    from sluiceway.engine import loading  # importing torch is slow, so it comes after the worker is known as loading

    return loading.load_engine(settings)


def serve(
    settings: Settings,
    stopper: Callable[[], threading.Event],
    load: "Callable[[Settings], Engine]" = load_engine,
    only_by_name: bool = False,
) -> None:
    """Once loaded, calls `stopper` and runs until that event is set. Until then it holds no jobs to hand back."""
    asyncio.run(check_stores(settings))
    name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
    info = WorkerInfo(id=name, model=settings.model or DEFAULT_MODEL, only_by_name=only_by_name)
    leases = ObservedLeases(settings, info)
    heartbeat = Heartbeat(leases, settings.lease_seconds)
    with closing(leases), heartbeat.running():
        log.info("Loading %s", info.model)
        engine = load(settings)
        from sluiceway.engine.machine import return_freed_memory
        from sluiceway.workers.loop import WorkerLoop

        gc.freeze()  # or each full collection would walk all of torch and transformers, and stall the streams
        loop = WorkerLoop(engine, leases, heartbeat, stopper())
        return_freed_memory()
        engine.describe_in(info)
        info.state = "ready"
        with suppress(Unavailable):
            leases.heartbeat()
        log.info("Ready: %s, %d slots, %d tokens of KV cache", info.model, info.max_sequences, engine.cache_tokens)
        loop.run()

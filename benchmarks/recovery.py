"""How long a live stream pauses when its worker dies, and how long a dead client goes on costing tokens.

Usage: python -m benchmarks.recovery [--model M]
"""

import argparse
import asyncio
import os
import random
import signal
import subprocess
import sys
import time

from benchmarks.service import MODEL, Call, print_table, running_service, timed_stream
from benchmarks.traffic import random_prompt
from sluiceway import AsyncClient
from sluiceway.contracts.settings import Settings

ROUNDS = 3
READER = "import sluiceway\nfor text in sluiceway.Client().stream('Hello', ignore_eos=True): print(flush=True)"


async def pause_after(settings: Settings, how: signal.Signals) -> float:
    async with AsyncClient(**dict(settings)) as client:
        call, prompt = Call(), random_prompt(random.Random(), 100)
        stream = asyncio.create_task(timed_stream(client, prompt, call, max_tokens=700, temperature=1.5))
        while not (busy := [info for info in await client.workers() if info.held_jobs]):
            await asyncio.sleep(0.1)
        await asyncio.sleep(random.random())
        if stream.done():
            raise SystemExit("The stream ended before its worker could be stopped")
        os.kill(int(busy[0].id.split("-")[-2]), how)
        await stream
    return max(call.gaps)


async def spending_after_client_dies(settings: Settings) -> float:
    """Until the worker reports that it holds no job, which it does once a second."""
    environment = os.environ | settings.as_environment()
    reader = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", READER, env=environment, stdout=subprocess.PIPE
    )
    await reader.stdout.readline()
    await asyncio.sleep(settings.lease_seconds)
    reader.kill()
    killed_at = time.perf_counter()
    await reader.wait()
    async with AsyncClient(**dict(settings)) as client:
        while any(info.held_jobs for info in await client.workers()):
            await asyncio.sleep(0.1)
    return time.perf_counter() - killed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model, figures = parser.parse_args().model, {}
    for how in (signal.SIGKILL, signal.SIGTERM):
        with running_service(workers=ROUNDS + 1, model=model, kv_cache_tokens=8192) as settings:
            pauses = [asyncio.run(pause_after(settings, how)) for _ in range(ROUNDS)]
            figures[f"Pause after {how.name} to the worker"] = f"{max(pauses):.2f}"
            if how == signal.SIGTERM:
                figures["Work after SIGKILL to the client"] = f"{asyncio.run(spending_after_client_dies(settings)):.2f}"
    print_table({f"Seconds, with a lease of {settings.lease_seconds:g}": figures})


if __name__ == "__main__":
    main()

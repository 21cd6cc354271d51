"""What backlogged tenants and priorities get, by the tokens that SQL says they were served.

Usage: python -m benchmarks.fairness [--model M] [--seconds N]
"""

import argparse
import asyncio
import random
from contextlib import AsyncExitStack, closing
from typing import Any, NamedTuple

from sqlalchemy import text

from benchmarks.service import MODEL, print_table, running_service
from benchmarks.traffic import flood
from sluiceway.cli.tenants import update_tenant
from sluiceway.contracts.settings import Settings
from sluiceway.db.database import Database
from sluiceway.scheduler.shares import cost

SETTLE_SECONDS = 10

# A job counts by the part of its run that lies in the window. The prompt counts at its first token.
SERVED = text("""
    SELECT tenant,
        sum(prompt_tokens * (first_token_at BETWEEN :start AND :end)::int),
        sum(output_tokens * greatest(0, extract(epoch FROM least(finished_at, :end) - greatest(first_token_at, :start)))
            / extract(epoch FROM finished_at - first_token_at))
    FROM jobs WHERE status = 'completed' GROUP BY tenant
""")


class Producer(NamedTuple):
    priority: str
    weight: int
    prompt_tokens: int
    output_tokens: int

    def shape(self, rng: random.Random) -> tuple[int, int]:
        return round(self.prompt_tokens * rng.uniform(0.5, 1.5)), round(self.output_tokens * rng.uniform(0.5, 1.5))


WEIGHTED = {
    "weight 1, long prompts": Producer("normal", 1, 200, 16),
    "weight 2, long answers": Producer("normal", 2, 20, 80),
    "weight 4, short jobs": Producer("normal", 4, 30, 20),
}
SATURATED = {"live, saturating": Producer("live", 1, 50, 30), "bulk beside it": Producer("bulk", 1, 50, 30)}


async def shares(settings: Settings, producers: dict[str, Producer], seconds: float) -> dict[str, float]:
    with closing(Database(settings)) as database:

        def ask(query: Any, **parameters: Any) -> list[Any]:
            with database.transaction() as connection:
                return list(connection.execute(query, parameters))

        async with AsyncExitStack() as floods:
            for tenant, producer in producers.items():
                await update_tenant(settings, tenant, {"weight": producer.weight})
                await floods.enter_async_context(flood(settings, tenant, producer.priority, 300, producer.shape))
            await asyncio.sleep(SETTLE_SECONDS)
            ((start,),) = ask(text("SELECT now()"))
            await asyncio.sleep(seconds)
            ((end,),) = ask(text("SELECT now()"))
            while ask(text("SELECT 1 FROM jobs WHERE status = 'running' AND started_at < :end"), end=end):
                await asyncio.sleep(1)
            rows = ask(SERVED, start=start, end=end)  # before the floods end, which erases their rows
    served = {tenant: cost(prompt, float(output)) for tenant, prompt, output in rows}
    return {tenant: served.get(tenant, 0) / sum(served.values()) for tenant in producers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seconds", type=float, default=45)
    arguments = parser.parse_args()
    total_weight = sum(producer.weight for producer in WEIGHTED.values())
    due = {tenant: producer.weight / total_weight for tenant, producer in WEIGHTED.items()}
    columns = {"Due": {tenant: f"{share:.1%}" for tenant, share in due.items()}}
    for name, options in {"One worker": {}, "Two workers": {"workers": 2, "threads": 1}}.items():
        with running_service(model=arguments.model, **options) as settings:
            got = asyncio.run(shares(settings, WEIGHTED, arguments.seconds))
        columns[name] = {tenant: f"{share:.1%} ({share / due[tenant] - 1:+.1%})" for tenant, share in got.items()}
    with running_service(model=arguments.model) as settings:
        got = asyncio.run(shares(settings, SATURATED, arguments.seconds / 2))
    columns["One worker"] |= {tenant: f"{share:.1%}" for tenant, share in got.items()}
    print_table(columns)


if __name__ == "__main__":
    main()

"""Any server that takes token ids and `ignore_eos` at /v1/completions, such as llama.cpp's or vLLM's."""

import asyncio
import os
import sys

from openai import AsyncOpenAI

from benchmarks.peers.pipe import Requests, forerunners, serve
from benchmarks.workloads import options_of

# llama.cpp filters by these two unless it is told not to.
EXTRAS = {"ignore_eos": True, "top_k": 0, "min_p": 0}


async def generate(model: str, url: str, requests: Requests) -> int:
    key = os.environ.get("PEER_API_KEY", "none")
    async with AsyncOpenAI(base_url=url, api_key=key, timeout=None, max_retries=0) as client:
        for wave in (forerunners(requests), requests):
            bodies = ({"model": model, "prompt": each["token_ids"], **EXTRAS, **options_of(each)} for each in wave)
            replies = await asyncio.gather(*(client.post("/completions", body=body, cast_to=object) for body in bodies))
    return sum(reply["usage"]["completion_tokens"] for reply in replies)


if __name__ == "__main__":
    serve("as the server was started", lambda requests: asyncio.run(generate(*sys.argv[1:], requests)))

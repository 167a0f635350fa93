"""Tokens a second through HTTP with a model that costs nothing: the relay, beside one Serve generator per request.

python -m scripts.bench.streaming
"""

import argparse
import asyncio
import json
import os
import statistics
import time
from typing import TYPE_CHECKING, Any

import aiohttp

from deployments.cli.local_ray import loopback_environment

if TYPE_CHECKING:
    from scripts.bench.free_model import FreeServer


SIGN = b"@"  # all that the model says


async def ask(url: str, requests: int, tokens: int, stream: bool = True) -> list[float]:
    """Sends them all at once, and checks that every token arrives. Gives the seconds to each one's first token."""
    body = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": tokens, "temperature": 0}

    async def one(session: aiohttp.ClientSession) -> float:
        started, first, text = time.perf_counter(), 0.0, bytearray()
        async with session.post(url, json=body | {"stream": stream}, raise_for_status=True) as response:
            async for data in response.content.iter_any():
                text += data
                if not first and SIGN in text:
                    first = time.perf_counter() - started
        if (arrived := text.count(SIGN)) != tokens:
            raise RuntimeError(f"{arrived} of {tokens} tokens arrived: {text[-300:]!r}")
        return first

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(one(session) for _ in range(requests)))


def run(server: "FreeServer", generators: bool, streams: int, tokens: int) -> dict[str, Any]:
    server.use_generators(generators)
    before, started = server.cpu_seconds(), time.perf_counter()
    asyncio.run(ask(server.url, streams, tokens))
    seconds, total = time.perf_counter() - started, streams * tokens
    cpu = {kind: round(1e6 * (now - before[kind]) / total, 1) for kind, now in server.cpu_seconds().items()}
    return {"tokens_per_second": round(total / seconds), "cpu_us_per_token": cpu}


def at_rest(server: "FreeServer", seconds: float = 10) -> dict[str, Any]:
    server.use_generators(False)
    first_tokens = [asyncio.run(ask(server.url, 1, 2))[0] for _ in range(50)]
    time.sleep(2)
    before = server.cpu_seconds()
    time.sleep(seconds)
    idle = {kind: round(100 * (now - before[kind]) / seconds, 1) for kind, now in server.cpu_seconds().items()}
    return {"first_token_ms": round(1000 * statistics.median(first_tokens), 1), "idle_percent_of_a_core": idle}


def measure(server: "FreeServer", streams: int, tokens: int, repeats: int) -> dict[str, Any]:
    sides = {"relay": False, "generators": True}
    for generators in sides.values():
        run(server, generators, streams, tokens=4)
    rounds = [{side: run(server, on, streams, tokens) for side, on in sides.items()} for _ in range(repeats)]
    result: dict[str, Any] = {"streams": streams, "tokens": tokens}
    for side in sides:
        runs = sorted((each[side] for each in rounds), key=lambda run: run["tokens_per_second"])
        result[side] = runs[len(runs) // 2] | {"runs": [run["tokens_per_second"] for run in runs]}
    result["ratio"] = round(result["relay"]["tokens_per_second"] / result["generators"]["tokens_per_second"], 2)
    return result | at_rest(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128, help="In each stream.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with loopback_environment() as environment:
        os.environ.update(environment)
        from scripts.bench.free_model import free_server

        with free_server(max_batch_size=args.streams, max_concurrent_requests=2 * args.streams) as server:
            result = measure(server, args.streams, args.tokens, args.repeats)
    print(json.dumps(result) if args.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()

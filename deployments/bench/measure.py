"""Sending prompts to a server and timing the streams that come back."""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np

from deployments.bench.load import Prompt


class BenchError(Exception):
    """The server could not be measured."""


@dataclass(frozen=True)
class Target:
    url: str  # up to and including /v1
    model: str | None = None  # None: the first that the server lists
    api_key: str | None = None
    ignore_eos: bool = True


@dataclass(frozen=True)
class Timing:
    """One request. Times are in seconds on one clock."""

    sent: float
    first_token: float
    ended: float
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Summary:
    requests: int
    prompt_tokens: float  # mean
    output_tokens: float
    first_token_ms: float  # median
    first_token_p95_ms: float
    per_token_ms: float | None  # median over requests; None if no answer had a second token
    tokens_per_second: float  # output tokens over the whole run, prefill included
    requests_per_second: float


def summarize(timings: list[Timing]) -> Summary:
    elapsed = max(t.ended for t in timings) - min(t.sent for t in timings)
    first = [1e3 * (t.first_token - t.sent) for t in timings]
    gaps = [1e3 * (t.ended - t.first_token) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
    return Summary(
        requests=len(timings),
        prompt_tokens=float(np.mean([t.prompt_tokens for t in timings])),
        output_tokens=float(np.mean([t.output_tokens for t in timings])),
        first_token_ms=float(np.median(first)),
        first_token_p95_ms=float(np.percentile(first, 95)),
        per_token_ms=float(np.median(gaps)) if gaps else None,
        tokens_per_second=sum(t.output_tokens for t in timings) / elapsed,
        requests_per_second=len(timings) / elapsed,
    )


async def measure(target: Target, prompts: list[Prompt], concurrency: int, max_tokens: int) -> list[Timing]:
    """Keep `concurrency` requests open until the prompts run out."""
    headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    limits, timeout = httpx.Limits(max_connections=None), httpx.Timeout(1800, connect=10)
    try:
        async with httpx.AsyncClient(base_url=target.url, headers=headers, limits=limits, timeout=timeout) as client:
            fields = {
                "model": target.model or await _first_model(client),
                "max_tokens": max_tokens,
                "temperature": 0,
                "stream": True,
                "stream_options": {"include_usage": True},
            } | ({"ignore_eos": True} if target.ignore_eos else {})
            bodies = iter([fields | {"messages": prompt.messages()} for prompt in prompts])

            async def worker() -> list[Timing]:
                return [await _time_request(client, body) for body in bodies]

            async with asyncio.TaskGroup() as group:
                workers = [group.create_task(worker()) for _ in range(concurrency)]
    except* (BenchError, httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as errors:
        first = errors.exceptions[0]
        raise BenchError(f"{target.url}: {str(first) or type(first).__name__}") from None
    return [timing for task in workers for timing in task.result()]


async def _first_model(client: httpx.AsyncClient) -> str:
    response = await client.get("models")
    if response.status_code != 200 or not response.json().get("data"):
        raise BenchError(f"/models answered {response.status_code} and named no model. Give one with --model.")
    return response.json()["data"][0]["id"]


async def _time_request(client: httpx.AsyncClient, body: dict[str, Any]) -> Timing:
    sent, first_token, usage = time.perf_counter(), None, None
    async with client.stream("POST", "chat/completions", json=body) as response:
        if response.status_code != 200:
            raise BenchError(f"the server answered {response.status_code}: {(await response.aread())[:300]!r}")
        async for line in response.aiter_lines():
            if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                continue
            chunk = json.loads(line[5:])
            if chunk.get("error"):
                raise BenchError(f"a stream ended with an error: {chunk['error']}")
            usage = chunk.get("usage") or usage
            choices = chunk.get("choices") or []
            # The opening chunk has only the role, and comes before any work is done.
            if first_token is None and any(
                c.get("delta", {}).get("content") or c.get("finish_reason") for c in choices
            ):
                first_token = time.perf_counter()
    if first_token is None or usage is None:
        raise BenchError("a stream had no tokens or no usage. The server must honour stream_options.include_usage.")
    return Timing(sent, first_token, time.perf_counter(), usage["prompt_tokens"], usage["completion_tokens"])

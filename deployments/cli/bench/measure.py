"""Sending prompts to a server and timing the streams that come back."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np

from deployments.cli.bench.load import BenchPrompt


class BenchError(Exception):
    """The server could not be measured."""


@dataclass(frozen=True)
class Target:
    url: str  # up to and including /v1
    model: str | None = None  # None: the first that the server lists
    api_key: str | None = None
    ignore_eos: bool = True


@dataclass(frozen=True)
class RequestTimes:
    """One request. Times are in seconds on one clock."""

    sent: float
    first_token: float
    ended: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None  # None if the server does not say
    chunk_times: tuple[float, ...] = ()  # when each piece of the answer came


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
    cached_tokens: float | None  # mean; None if the server does not say


def summarize(timings: list[RequestTimes]) -> Summary:
    elapsed = max(t.ended for t in timings) - min(t.sent for t in timings)
    first = [1e3 * (t.first_token - t.sent) for t in timings]
    gaps = [1e3 * (t.ended - t.first_token) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
    cached = [t.cached_tokens for t in timings if t.cached_tokens is not None]
    return Summary(
        requests=len(timings),
        prompt_tokens=float(np.mean([t.prompt_tokens for t in timings])),
        output_tokens=float(np.mean([t.output_tokens for t in timings])),
        first_token_ms=float(np.median(first)),
        first_token_p95_ms=float(np.percentile(first, 95)),
        per_token_ms=float(np.median(gaps)) if gaps else None,
        tokens_per_second=sum(t.output_tokens for t in timings) / elapsed,
        requests_per_second=len(timings) / elapsed,
        cached_tokens=sum(cached) / len(timings) if cached else None,
    )


def rate_while_all_decode(timings: list[RequestTimes]) -> float:
    """Returns tokens per second, from when every answer has begun until the first one ends."""
    start, end = max(t.first_token for t in timings), min(t.ended for t in timings)
    if end <= start:
        raise BenchError("one answer ended before another began, so they never all decoded at once.")
    tokens = 0.0
    for t in timings:
        times = t.chunk_times or (t.first_token, t.ended)
        # A chunk may hold more than one token, and the streams of one step do not arrive at the same instant.
        before, after = np.interp([start, end], times, np.linspace(1, t.output_tokens, len(times)))
        tokens += float(after - before)
    return tokens / (end - start)


async def measure(target: Target, prompts: list[BenchPrompt], concurrency: int, max_tokens: int) -> list[RequestTimes]:
    """Keep `concurrency` requests open until the prompts run out."""
    chats = iter([prompt.messages() for prompt in prompts])
    async with connect(target) as ask:

        async def worker() -> list[RequestTimes]:
            return [await ask(messages, max_tokens) for messages in chats]

        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(worker()) for _ in range(concurrency)]
    return [timing for task in workers for timing in task.result()]


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Callable[[list[dict[str, Any]], int], Awaitable[RequestTimes]]]:
    """Gives a function that times one request, from its messages and the length of its answer."""
    headers = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    # No connection is used twice, since some servers close theirs after a stream without saying so.
    limits, timeout = httpx.Limits(max_connections=None, max_keepalive_connections=0), httpx.Timeout(1800, connect=10)
    try:
        async with httpx.AsyncClient(base_url=target.url, headers=headers, limits=limits, timeout=timeout) as client:
            fields = {
                "model": target.model or await _first_model(client),
                "temperature": 0,
                "stream": True,
                "stream_options": {"include_usage": True},
            } | ({"ignore_eos": True} if target.ignore_eos else {})
            yield lambda messages, length: _time_request(client, fields | {"messages": messages, "max_tokens": length})
    except* (BenchError, httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as errors:
        first = errors.exceptions[0]
        raise BenchError(f"{target.url}: {str(first) or type(first).__name__}") from None


def api_url(url: str) -> str:
    """Returns a server's address up to and including /v1, however much of the route was given."""
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"


async def _first_model(client: httpx.AsyncClient) -> str:
    response = await client.get("models")
    if response.status_code != 200 or not response.json().get("data"):
        raise BenchError(f"/models answered {response.status_code} and named no model. Give one with --model.")
    return response.json()["data"][0]["id"]


async def _time_request(client: httpx.AsyncClient, body: dict[str, Any]) -> RequestTimes:
    times: list[float] = []
    sent, usage = time.perf_counter(), None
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
            # The opening chunk has only the role, and comes before any work is done. Some servers close with a chunk
            # that has only the reason, which is no token unless none had any text.
            if any(map(_has_text, choices)) or (not times and any(c.get("finish_reason") for c in choices)):
                times.append(time.perf_counter())
    if not times or usage is None:
        raise BenchError("a stream had no tokens or no usage. The server must honour stream_options.include_usage.")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    ended = time.perf_counter()
    return RequestTimes(sent, times[0], ended, usage["prompt_tokens"], usage["completion_tokens"], cached, tuple(times))


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return any(delta.get(field) for field in ("content", "reasoning_content", "reasoning"))

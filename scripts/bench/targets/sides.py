"""What is timed: a server through HTTP, or transformers' `generate` in this process."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers.generation.streamers import BaseStreamer

from deployments.cli.bench.load import BenchPrompt
from deployments.cli.bench.measure import BenchError, RequestTimes, Target, connect
from deployments.cli.verify.reference import Reference

LARGEST_BATCH = 8


@dataclass(frozen=True)
class Arrival:
    prompt: BenchPrompt
    tokens: int  # the length of its answer
    at: float = 0  # seconds from the start to its arrival


class Side(Protocol):
    name: str

    def serve(self, requests: list[Arrival]) -> list[RequestTimes]:
        """The requests are in their order of arrival, and so are the timings."""


class Remote:
    def __init__(self, name: str, target: Target) -> None:
        self.name, self._target = name, target
        self.history: list[RequestTimes] = []

    def serve(self, requests: list[Arrival]) -> list[RequestTimes]:
        return self.send([(request.prompt.messages(), request.tokens, request.at) for request in requests])

    def send(self, chats: list[tuple[list[dict[str, Any]], int, float]]) -> list[RequestTimes]:
        """Each is a request's messages, the length of its answer, and the time of its arrival."""

        async def send_all() -> list[RequestTimes]:
            async with connect(self._target) as ask:

                async def send_one(messages: list[dict[str, Any]], tokens: int, at: float) -> RequestTimes:
                    await asyncio.sleep(at)
                    timing = await ask(messages, tokens)
                    if timing.output_tokens != tokens:
                        raise BenchError(f"an answer had {timing.output_tokens} tokens in place of {tokens}.")
                    return timing

                return await asyncio.gather(*(send_one(*chat) for chat in chats))

        timings = asyncio.run(send_all())
        self.history += timings
        return timings


class Transformers:
    def __init__(self, checkpoint: Path, dtype: str) -> None:
        self.name, self.dtype = f"transformers, {dtype}", dtype
        self._reference = Reference(checkpoint, getattr(torch, dtype))

    def serve(self, requests: list[Arrival]) -> list[RequestTimes]:
        return padded_batches(requests, self._generate)

    def _generate(self, prompts: list[BenchPrompt], tokens: int) -> list[float]:
        clock = _Clock()
        chats = [prompt.chat() for prompt in prompts]
        self._reference.generate(*chats, max_tokens=tokens, eos_token_id=None, streamer=clock)
        return clock.seconds[1:]


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.seconds: list[float] = []  # the first is the prompt's

    def put(self, value: torch.Tensor) -> None:
        self.seconds.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass


def padded_batches(
    requests: list[Arrival], generate: Callable[[list[BenchPrompt], int], list[float]]
) -> list[RequestTimes]:
    """A server that batches whatever has arrived, runs until the longest answer is done, and streams each answer.

    `generate` gives the seconds from its call to each token. Time with nothing to do is counted but not waited.
    """
    timings: list[RequestTimes] = []
    now = 0.0
    while waiting := requests[len(timings) :]:
        now = max(now, waiting[0].at)
        batch = [request for request in waiting[:LARGEST_BATCH] if request.at <= now]
        seconds = generate([request.prompt for request in batch], max(request.tokens for request in batch))
        times = tuple(now + each for each in seconds)
        timings += [
            RequestTimes(r.at, times[0], times[r.tokens - 1], 0, r.tokens, None, times[: r.tokens]) for r in batch
        ]
        now = times[-1]
    return timings

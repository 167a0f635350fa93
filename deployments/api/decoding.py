"""Decoding images and video on a few threads, within a memory budget that all requests share."""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from deployments.api.pixel_cache import PixelCache
from engine.errors import RequestError
from engine.inputs.media import Media
from engine.types import Image

# A GPU can take more pictures a second than four cores decode, so the threads follow the cores. The two kinds are
# apart, so that a picture does not wait for a thread behind long videos.
_CORES = min(32, os.cpu_count() or 1)
_THREADS = {"image": max(4, _CORES), "video": max(2, _CORES // 4)}


class Decoded(NamedTuple):
    spans: list[Image]
    seconds: float


class Budget:
    """First come, first served, so that small takers cannot starve a large one."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, amount: int) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((amount, granted))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self.give(0 if granted.cancelled() else amount)
            raise

    def give(self, amount: int) -> None:
        self.free += amount
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            amount, granted = self._waiting[0]
            if not granted.cancelled():
                if amount > self.free:
                    return
                self.free -= amount
                granted.set_result(None)
            self._waiting.popleft()


class Decoder:
    def __init__(self, max_bytes: int, max_cached_bytes: int = 0) -> None:
        self.budget, self.cache = Budget(max_bytes), PixelCache(max_cached_bytes)
        self._idle = {kind: asyncio.Semaphore(count) for kind, count in _THREADS.items()}
        self._pool = ThreadPoolExecutor(sum(_THREADS.values()), "decode")

    async def decode_all(self, media: Sequence[Media]) -> dict[Media, Decoded]:
        for item in media:
            if (needed := item.decoding_bytes) > (most := self.budget.size):
                raise item.error(f"needs {needed} bytes to be decoded, and the limit is {most} (--max-decoding-bytes)")
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {item: group.create_task(self._cached(item)) for item in media}
        except* RequestError as failures:
            raise failures.exceptions[0] from None
        return {item: task.result() for item, task in tasks.items()}

    async def _cached(self, item: Media) -> Decoded:
        if item.identity is None or 3 * math.prod(item.processed_size) > self.cache.max_bytes:
            return await self._decode(item)
        seconds = 0.0

        async def decode() -> list[Image]:
            nonlocal seconds
            spans, seconds = await self._decode(item)
            return spans

        return Decoded(await self.cache.get(item.identity, decode), seconds)

    async def _decode(self, item: Media) -> Decoded:
        loop, idle, needed = asyncio.get_running_loop(), self._idle[item.kind], item.decoding_bytes

        def release() -> None:
            self.budget.give(needed)
            idle.release()

        def ended(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(release)

        await idle.acquire()
        try:
            await self.budget.take(needed)
        except asyncio.CancelledError:
            idle.release()
            raise
        work = self._pool.submit(_timed, item)
        work.add_done_callback(ended)  # not when this task ends: a thread outlives a request that is cancelled
        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            item.abandon()
            raise


def _timed(item: Media) -> Decoded:
    started = time.perf_counter()
    return Decoded(item.decode(), time.perf_counter() - started)

"""Decoding images and video on a few threads, within a memory budget that all requests share."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from deployments.budget import Budget
from deployments.ingress.media.pixel_cache import PixelCache
from engine.errors import RequestError
from engine.media.base import Media
from engine.media.documents.pdfium_pool import MAX_PROCESSES
from engine.types import Image

# A GPU can take more pictures a second than four cores decode, so the threads follow the cores. The kinds are
# apart, so that a picture does not wait for a thread behind long videos, or behind pages that wait for PDFium.
_CORES = min(32, os.cpu_count() or 1)
_THREADS = {"image": max(4, _CORES), "video": max(2, _CORES // 4), "pdf": MAX_PROCESSES}


class Decoded(NamedTuple):
    spans: list[Image]
    seconds: float


class Decoder:
    def __init__(self, max_bytes: int, max_cached_bytes: int = 0) -> None:
        self.budget, self.cache = Budget(max_bytes), PixelCache(max_cached_bytes)
        self._idle = {kind: asyncio.Semaphore(count) for kind, count in _THREADS.items()}
        self._pool = ThreadPoolExecutor(sum(_THREADS.values()), "decode")

    def check(self, media: Sequence[Media]) -> None:
        for item in media:
            if (needed := item.decoding_bytes) > (most := self.budget.size):
                raise item.error(f"needs {needed} bytes to be decoded, and the limit is {most} (--max-decoding-bytes)")

    async def decode_all(self, media: Sequence[Media], cache_salt: str | None = None) -> dict[Media, Decoded]:
        """They must have passed `check`."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {item: group.create_task(self._cached(item, cache_salt)) for item in media}
        except* RequestError as failures:
            raise failures.exceptions[0] from None
        return {item: task.result() for item, task in tasks.items()}

    async def _cached(self, item: Media, cache_salt: str | None) -> Decoded:
        if item.identity is None or 3 * math.prod(item.processed_size) > self.cache.max_bytes:
            return await self._decode(item)
        seconds = 0.0

        async def decode() -> list[Image]:
            nonlocal seconds
            spans, seconds = await self._decode(item)
            return spans

        return Decoded(await self.cache.get((item.identity, cache_salt), decode), seconds)

    async def _decode(self, item: Media) -> Decoded:
        loop, idle, needed = asyncio.get_running_loop(), self._idle[item.queue or item.kind], item.decoding_bytes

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

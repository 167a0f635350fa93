"""Letting a burst of requests through Serve's proxy no faster than the ingress takes them in.

Serve hands every request to an ingress as it arrives, at several milliseconds of that ingress's CPU. Behind a thousand
of them, a probe or the next token of a stream would wait for seconds.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

GROUP = 4  # requests. Two groups may be on their way at once, so that the ingress is never left idle.
_BURST_SECONDS = 0.05  # a group that takes longer than this to arrive is no burst
_PATIENCE_SECONDS = 1.0  # for a round trip, so that a frozen ingress does not hold up the others for long


class Turnstile:
    """After each group it asks the ingress for an empty reply. An ingress works in order, so it has then seen them."""

    def __init__(self, app: ASGIApp, applies: Callable[[str], bool]) -> None:
        self._app, self._applies = app, applies
        self._turns = asyncio.Semaphore(2 * GROUP)
        self._passed, self._last_group = 0, -math.inf
        self._round_trips: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] == "POST" and self._applies(scope["path"]):
            waited = self._turns.locked()
            await self._turns.acquire()
            self._passed += 1
            if self._passed % GROUP == 0:
                before, self._last_group = self._last_group, time.monotonic()
                task = asyncio.create_task(self._end_group(scope, waited or self._last_group - before < _BURST_SECONDS))
                self._round_trips.add(task)
                task.add_done_callback(self._round_trips.discard)
        await self._app(scope, receive, send)

    async def _end_group(self, like: Scope, in_a_burst: bool) -> None:
        try:
            if in_a_burst:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self._round_trip(like)
        finally:
            for _ in range(GROUP):
                self._turns.release()

    async def _round_trip(self, like: Scope) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b"", "more_body": False})

        async def discard(message: Message) -> None:
            pass

        page = {"method": "HEAD", "path": "/", "raw_path": b"/", "query_string": b"", "headers": []}
        await self._app({**like, **page}, messages.get, discard)

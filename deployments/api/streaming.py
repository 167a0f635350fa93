"""Carrying the outputs of one or several requests to a client, as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing

from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from deployments.api.body import Json, event
from deployments.api.errors import ApiError, as_api_error
from engine.errors import RequestError
from engine.types import Output

QUIET_SECONDS = 10

Batch = tuple[int, list[Output]]  # a request's index, and its new outputs, of which there may be none


async def merged(answers: list[AsyncGenerator[list[Output], None]]) -> AsyncGenerator[Batch, None]:
    if len(answers) == 1:  # without a task for each batch
        async with aclosing(answers[0]):
            async for outputs in answers[0]:
                yield 0, outputs
        return

    arrived: asyncio.Queue[Batch | Exception | None] = asyncio.Queue()

    async def pump(index: int) -> None:
        try:
            async with aclosing(answers[index]):
                async for outputs in answers[index]:
                    arrived.put_nowait((index, outputs))
            arrived.put_nowait(None)
        except Exception as error:
            arrived.put_nowait(error)

    pumps = [asyncio.create_task(pump(index)) for index in range(len(answers))]
    try:
        for _ in pumps:
            while item := await arrived.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()


async def kept_alive(events: AsyncIterator[str], error_body: Callable[[ApiError], Json]) -> AsyncIterator[str]:
    written = time.monotonic()
    try:
        async for text in events:
            if text or time.monotonic() - written > QUIET_SECONDS:
                yield text or ": waiting\n\n"  # a comment, or a load balancer may close the connection
                written = time.monotonic()
    except (ApiError, RequestError) as error:  # the status has been sent; clients raise on this event
        yield event(error_body(as_api_error(error)))


async def prepend(first: Batch, rest: AsyncIterator[Batch]) -> AsyncIterator[Batch]:
    yield first
    async for batch in rest:
        yield batch


class EventStream(StreamingResponse):
    """Releases what the request holds however the response ends, even if it never starts."""

    def __init__(self, events: AsyncIterator[str], held: AsyncExitStack, headers: Mapping[str, str] | None) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_or_disconnect() -> Message:
            try:
                return await receive()
            except Exception:  # when a client leaves, Serve may raise the error that ended its call to the proxy
                return {"type": "http.disconnect"}

        async with self._held:
            await super().__call__(scope, receive_or_disconnect, send)

"""Sending an exchange's events to a client, as server-sent events."""

import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from deployments.ingress.errors import ApiError, as_api_error
from deployments.ingress.exchange import QUIET_SECONDS, Exchange
from engine.errors import RequestError

Dialect = Callable[[ApiError], tuple[int, dict[str, Any]]]  # a wire format's status and body for an error


def sse(payload: Mapping[str, Any], event: str | None = None) -> str:
    """A server-sent event. It has ASCII escapes, since some clients also end a line at U+2028 and U+0085."""
    name = f"event: {event}\n" if event else ""
    return f"{name}data: {json.dumps(payload, separators=(',', ':'))}\n\n"


class EventStream(StreamingResponse):
    """Takes over what the exchange holds, and releases it however the response ends, even if it never starts."""

    def __init__(
        self, exchange: Exchange, texts: AsyncIterator[str], dialect: Dialect, headers: Mapping[str, str] | None = None
    ) -> None:
        """`texts` has one for each batch of events, if only an empty one."""
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})}
        super().__init__(_kept_alive(texts, dialect), headers=headers, media_type="text/event-stream")
        self._held: AsyncExitStack = exchange.held.pop_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_or_disconnect() -> Message:
            try:
                return await receive()
            except Exception:  # when a client leaves, Serve may raise the error that ended its call to the proxy
                return {"type": "http.disconnect"}

        async with self._held:
            await super().__call__(scope, receive_or_disconnect, send)


async def _kept_alive(texts: AsyncIterator[str], dialect: Dialect) -> AsyncIterator[str]:
    written = time.monotonic()
    try:
        async for text in texts:
            if text or time.monotonic() - written > QUIET_SECONDS:
                yield text or ": waiting\n\n"  # a comment, without which a load balancer may close the connection
                written = time.monotonic()
    except (ApiError, RequestError) as error:  # the status has been sent, but clients raise on this event
        body = dialect(as_api_error(error))[1]
        yield sse(body, body.get("type"))  # a format that names its events has the name in each body too

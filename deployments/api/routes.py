"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from typing import Any, Protocol

import fastapi
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import SecretStr
from starlette.types import Receive, Scope, Send

from deployments.api.chat_request import parse_chat_request
from deployments.api.chat_response import ChatResponse
from deployments.api.errors import ApiError, as_api_error, install_error_handlers
from deployments.api.prepare import Preparer
from deployments.fetch import Fetcher
from deployments.settings import Settings
from deployments.telemetry.record import Record
from deployments.telemetry.requests import RequestObserver
from engine.checkpoint.spec import ModelSpec
from engine.inputs.tokenizer import Tokenizer
from engine.types import Limits, Output, Request

MAX_BODY_BYTES = 64 * 2**20
MAX_BODY_SECONDS = 120.0


class Model(Protocol):
    async def probe(self) -> Limits | None:
        """Raises a 503 unless the model can answer now, or is asleep. Then its limits may not be known yet."""

    async def limits(self) -> Limits:
        """Waits for the model, and wakes it if need be."""

    def generate(self, request: Request, stream: bool, record: Record) -> AsyncGenerator[list[Output], None]:
        """Outputs in batches. The first, which may be empty, means admitted. Closing this cancels the request."""


def create_api(
    settings: Settings,
    spec: ModelSpec,
    tokenizer: Tokenizer,
    model: Model,
    observer: RequestObserver,
    scrape: Callable[[], Awaitable[bytes | None]],
) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="qwen2vl-serve", openapi_url=None)
    install_error_handlers(app)
    preparer = Preparer(spec, tokenizer, Fetcher(settings.allowed_media_hosts))
    slots = _Slots(settings.requests_per_ingress)
    started = int(time.time())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        await model.probe()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> fastapi.Response:
        if (text := await scrape()) is None:
            raise ApiError(503, "The Metrics deployment is not answering. It may be restarting.")
        return fastapi.Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    async def models(http: fastapi.Request) -> dict[str, Any]:
        _authorize(http, settings.api_key)
        limits = await model.probe()  # clients poll this route to learn that the server is up
        card = {"id": settings.model_id, "object": "model", "created": started, "owned_by": "qwen2vl-serve"}
        length = limits.max_total_tokens if limits else settings.max_total_tokens
        return {"object": "list", "data": [card | {"max_model_len": length}]}

    @app.post("/v1/chat/completions")
    async def chat_completions(http: fastapi.Request) -> fastapi.Response:
        async with AsyncExitStack() as held:
            record = held.enter_context(observer.observe("/v1/chat/completions", http.headers))
            held.enter_context(_noting_errors(record))
            _authorize(http, settings.api_key)
            held.enter_context(slots.take())
            chat = await asyncio.to_thread(parse_chat_request, await _read_body(http))
            record.enter("wait")
            request = await preparer.prepare(chat, await model.limits(), record)
            stream, include_usage = chat.stream, chat.stream_options.include_usage
            del chat  # it may hold megabytes of base64, and the request may wait long

            response = ChatResponse(request, settings.model_id, tokenizer)
            batches = await held.enter_async_context(aclosing(_answer(model, request, stream, record)))
            if not stream:
                outputs = [output async for batch in batches for output in batch]
                return JSONResponse(await asyncio.to_thread(response.whole, outputs))
            first = await anext(batches)  # once the stream has begun, its status can no longer change
            return _EventStream(response.events(_prepend(first, batches), include_usage), held.pop_all())

    return app


async def _answer(model: Model, request: Request, stream: bool, record: Record) -> AsyncGenerator[list[Output], None]:
    record.enter("queue")
    with _noting_errors(record):  # here too, since a stream turns its error into an event
        async with aclosing(model.generate(request, stream, record)) as batches:
            async for batch in batches:
                reason = batch[-1].finish_reason if batch else None
                if reason == "error":
                    yield batch[:-1]
                    advice = "With float16 that is overflow: use --dtype bfloat16."
                    raise ApiError(500, f"The model's output was not finite. {advice}")
                if reason:
                    record.status, record.finish_reason = 200, reason
                yield batch


@contextmanager
def _noting_errors(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.status = as_api_error(error).status
        raise


def _authorize(http: fastapi.Request, key: SecretStr | None) -> None:
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    if key and not (
        scheme.lower() == "bearer"
        and hmac.compare_digest(given.strip().encode("latin-1"), key.get_secret_value().encode())
    ):
        raise ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")


class _Slots:
    def __init__(self, limit: int) -> None:
        self._limit, self._taken = limit, 0

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._taken >= self._limit:
            message = f"The server is at its limit of {self._limit} requests (--max-concurrent-requests)."
            raise ApiError(429, message, code="overloaded")
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1


class _EventStream(StreamingResponse):
    """Releases what the request holds however the response ends, even if it never starts."""

    def __init__(self, events: AsyncIterator[str], held: AsyncExitStack) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


async def _read_body(http: fastapi.Request) -> bytes:
    too_large = ApiError(413, f"The request's body is larger than the limit of {MAX_BODY_BYTES} bytes.")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):  # a stalled upload would hold its slot for ever
            async for part in http.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    break
    except TimeoutError:
        raise ApiError(408, f"The request's body did not arrive within {MAX_BODY_SECONDS:g} seconds.") from None
    except Exception:  # Starlette's ClientDisconnect, or under Serve whatever error ended its call to the proxy
        raise ApiError(400, "The connection closed before the request's body had arrived.") from None
    if len(body) > MAX_BODY_BYTES:
        raise too_large
    return bytes(body)


async def _prepend(first: list[Output], rest: AsyncIterator[list[Output]]) -> AsyncIterator[list[Output]]:
    yield first
    async for batch in rest:
        yield batch

"""What every route that runs the model shares, whatever its wire format."""

import asyncio
import hmac
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import fastapi
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from deployments.api.content import Prompt
from deployments.api.errors import ApiError, as_api_error
from deployments.api.prepare import Prepared, Preparer
from deployments.api.wire import Body, Json, event, parse_json, read_body, validate
from deployments.settings import Settings
from deployments.telemetry.record import Record
from deployments.telemetry.requests import RequestObserver
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.inputs.options import Options
from engine.inputs.tokenizer import Tokenizer
from engine.types import Limits, Output, Request

_QUIET_SECONDS = 10
_SEED_STEP = 0x9E3779B97F4A7C15  # so that the choices of one seed are not those of the next

Batch = tuple[int, list[Output]]  # a request's index, and its new outputs, of which there may be none


class Model(Protocol):
    async def probe(self) -> Limits | None:
        """Raises a 503 unless the model can answer now, or is asleep. Then its limits may not be known yet."""

    async def limits(self) -> Limits:
        """Waits for the model, and wakes it if need be."""

    def generate(self, request: Request, stream: bool, record: Record) -> AsyncGenerator[list[Output], None]:
        """Outputs in batches. The first, which may be empty, means admitted. Closing this cancels the request."""


class Service:
    def __init__(
        self, settings: Settings, spec: ModelSpec, tokenizer: Tokenizer, model: Model, observer: RequestObserver
    ) -> None:
        self.settings, self.spec, self.tokenizer, self.model = settings, spec, tokenizer, model
        self.preparer = Preparer(spec, tokenizer, settings)
        self._observer = observer
        self._slots_taken = 0

    @asynccontextmanager
    async def accept(self, http: fastapi.Request) -> AsyncIterator["Exchange"]:
        async with AsyncExitStack() as held:
            record = held.enter_context(self._observer.observe(http.scope["route"].path, http.headers))
            held.enter_context(_noting_errors(record))
            self.authorize(http)
            held.enter_context(self._slot())
            yield Exchange(self, http, record, held)

    def authorize(self, http: fastapi.Request) -> None:
        if key := self.settings.api_key:
            scheme, _, given = http.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), key.get_secret_value().encode())
            if scheme.lower() != "bearer" or not right:
                raise ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    @contextmanager
    def _slot(self) -> Iterator[None]:
        if self._slots_taken >= (limit := self.settings.requests_per_ingress):
            message = f"The server is at its limit of {limit} requests (--max-concurrent-requests)."
            raise ApiError(429, message, code="overloaded")
        self._slots_taken += 1
        try:
            yield
        finally:
            self._slots_taken -= 1


class Exchange:
    """One HTTP request that holds a slot."""

    def __init__(self, service: Service, http: fastapi.Request, record: Record, held: AsyncExitStack) -> None:
        self.service, self.record, self._http, self._held = service, record, http, held

    async def body(self, kind: type[Body] | Callable[[Any], type[Body]]) -> Body:
        """`kind` may be a function of the JSON. Drop the result once it is prepared: it can hold megabytes."""

        def parse(body: bytes) -> Body:
            data = parse_json(body)
            return validate(kind if isinstance(kind, type) else kind(data), data)

        return await asyncio.to_thread(parse, await read_body(self._http, self.service.settings.payload_limit))

    async def prepare(self, prompt: Prompt, options: Options) -> Prepared:
        settings = self.service.settings
        if len(options.stops) > (most := settings.max_stop_sequences):
            raise RequestError(
                f"stop has {len(options.stops)} strings; the limit is {most} (--max-stop-sequences).", "stop"
            )
        if max(map(len, options.stops), default=0) > (most := settings.max_stop_length):
            raise RequestError(f"A stop string is longer than the limit of {most} (--max-stop-length).", "stop")
        options.check(self.service.spec)
        self.record.enter("wait")
        return await self.service.preparer.prepare(prompt, options, await self.service.model.limits(), self.record)

    async def whole(self, requests: Sequence[Request]) -> list[list[Output]]:
        """Each request's outputs."""
        answers: list[list[Output]] = [[] for _ in requests]
        async with aclosing(self._generate(requests, stream=False)) as batches:
            async for index, outputs in batches:
                answers[index] += outputs
        return answers

    async def stream(
        self,
        requests: Sequence[Request],
        events: Callable[[AsyncIterator[Batch]], AsyncIterator[str]],
        error_body: Callable[[ApiError], Json] = ApiError.body,
        headers: Mapping[str, str] | None = None,
    ) -> fastapi.Response:
        """`events` yields text for each batch, if only "". An error ends the stream with `error_body` as an event."""
        batches = await self._held.enter_async_context(aclosing(self._generate(requests, stream=True)))
        first = await anext(batches)  # once the stream has begun, its status can no longer change
        return _EventStream(_written(events(_prepend(first, batches)), error_body), self._held.pop_all(), headers)

    async def _generate(self, requests: Sequence[Request], stream: bool) -> AsyncGenerator[Batch, None]:
        record, unfinished = self.record, len(requests)
        record.enter("queue")
        answers = [
            self.service.model.generate(replace(request, id=f"{record.id}-{index}"), stream, record)
            for index, request in enumerate(requests)
        ]
        with _noting_errors(record):  # here too, since a stream turns its error into an event
            async with aclosing(_merged(answers)) as batches:
                async for index, outputs in batches:
                    reason = outputs[-1].finish_reason if outputs else None
                    if reason == "error":
                        yield index, outputs[:-1]
                        raise _failure(outputs[-1])
                    if reason and not (unfinished := unfinished - 1):
                        record.status, record.finish_reason = 200, reason
                    yield index, outputs


def choices(request: Request, count: int) -> list[Request]:
    """Copies that sample differently. The first is what the request alone would give."""
    sampling = request.sampling
    return [replace(request, sampling=replace(sampling, seed=sampling.seed + i * _SEED_STEP)) for i in range(count)]


def _failure(output: Output) -> ApiError:
    if output.text:
        return ApiError(400, output.text)
    return ApiError(500, "The model's output was not finite. With float16 that is overflow: use --dtype bfloat16.")


async def _merged(answers: list[AsyncGenerator[list[Output], None]]) -> AsyncGenerator[Batch, None]:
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


async def _written(events: AsyncIterator[str], error_body: Callable[[ApiError], Json]) -> AsyncIterator[str]:
    written = time.monotonic()
    try:
        async for text in events:
            if text or time.monotonic() - written > _QUIET_SECONDS:
                yield text or ": waiting\n\n"  # a comment, or a load balancer may close the connection
                written = time.monotonic()
    except (ApiError, RequestError) as error:  # the status has been sent; clients raise on this event
        yield event(error_body(as_api_error(error)))


async def _prepend(first: Batch, rest: AsyncIterator[Batch]) -> AsyncIterator[Batch]:
    yield first
    async for batch in rest:
        yield batch


@contextmanager
def _noting_errors(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.status = as_api_error(error).status
        raise


class _EventStream(StreamingResponse):
    """Releases what the request holds however the response ends, even if it never starts."""

    def __init__(self, events: AsyncIterator[str], held: AsyncExitStack, headers: Mapping[str, str] | None) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})}
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)

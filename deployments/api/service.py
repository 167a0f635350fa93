"""What every route that runs the model shares, whatever its wire format."""

import asyncio
import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import fastapi

from deployments.api.content import Prompt
from deployments.api.errors import ApiError, as_api_error, unavailable
from deployments.api.prepare import Prepared, Preparer
from deployments.api.streaming import Batch, EventStream, kept_alive, merged, prepend
from deployments.api.threads import aside_if_large
from deployments.api.wire import Body, Json, parse_json, read_body, validate
from deployments.settings import Settings
from deployments.telemetry.record import Record
from deployments.telemetry.requests import RequestObserver
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.inputs.options import Options
from engine.inputs.tokenizer import Tokenizer
from engine.types import Limits, Output, Request

_SEED_STEP = 0x9E3779B97F4A7C15  # so that the choices of one seed are not those of the next

Given = TypeVar("Given")
Made = TypeVar("Made")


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
        self._slots_taken = self._bytes_held = 0
        self._grammar_threads = ThreadPoolExecutor(2, "grammar")
        self.stopping = False

    @asynccontextmanager
    async def accept(self, http: fastapi.Request) -> AsyncIterator["Exchange"]:
        async with AsyncExitStack() as held:
            record = held.enter_context(self._observer.observe(http.scope["route"].path, http.headers))
            held.enter_context(_noting_errors(record))
            self.authorize(http)
            self._refuse_if_stopping()
            held.enter_context(self._slot())
            exchange = Exchange(self, http, record, held)
            held.callback(exchange.hold, 0)
            yield exchange

    async def probe(self) -> Limits | None:
        """As `Model.probe`."""
        self._refuse_if_stopping()
        return await self.model.probe()

    def _refuse_if_stopping(self) -> None:
        if self.stopping:
            raise unavailable("The server is stopping.")

    async def compiling(self, work: Callable[[Given, "Service"], Made], given: Given) -> Made:
        """Make a grammar. Each waits for a process, so they have threads of their own and hold up no other request."""
        return await asyncio.get_running_loop().run_in_executor(self._grammar_threads, work, given, self)

    def authorize(self, http: fastapi.Request) -> None:
        if key := self.settings.api_key:
            scheme, _, given = http.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), key.get_secret_value().encode())
            if scheme.lower() != "bearer" or not right:
                raise ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    def trade_bytes(self, before: int, after: int) -> None:
        """Change what one request holds. A request that is alone may hold any amount."""
        others, limit = self._bytes_held - before, self.settings.max_held_bytes
        if after > before and others and others + after > limit:
            message = f"Other requests hold the server's {limit} bytes for bodies and pixels (--max-held-bytes)."
            raise ApiError(429, message, code="overloaded")
        self._bytes_held = others + after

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
        self._bytes = self._body_bytes = 0

    def hold(self, size: int) -> None:
        self.service.trade_bytes(self._bytes, size)
        self._bytes = size

    async def body(self, kind: type[Body] | Callable[[Any], type[Body]]) -> Body:
        """`kind` may be a function of the JSON. Drop the result once it is prepared: it can hold megabytes."""

        def parse(body: bytes) -> Body:
            data = parse_json(body)
            return validate(kind if isinstance(kind, type) else kind(data), data)

        body = await read_body(self._http, self.service.settings.payload_limit, self.hold)
        self._body_bytes = len(body)  # Serve keeps what arrived last, which may be all of it, until the request ends
        return await self.reading_body(partial(parse, body))

    async def reading_body(self, work: Callable[[], Made]) -> Made:
        """Do work that takes as long as the body is large."""
        return await aside_if_large(self._body_bytes, work)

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
        prepared = await self.service.preparer.prepare(prompt, options, await self.service.model.limits(), self.record)
        self.hold(self._bytes + _pixel_bytes(prepared.request))
        return prepared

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
        return EventStream(kept_alive(events(prepend(first, batches)), error_body), self._held.pop_all(), headers)

    async def _generate(self, requests: Sequence[Request], stream: bool) -> AsyncGenerator[Batch, None]:
        record, unfinished = self.record, len(requests)
        record.enter("queue")
        self.hold(self._body_bytes + sum(map(_pixel_bytes, requests)))  # Ray copies each choice's pixels
        answers = [
            self.service.model.generate(replace(request, id=f"{record.id}-{index}"), stream, record)
            for index, request in enumerate(requests)
        ]
        with _noting_errors(record):  # here too, since a stream turns its error into an event
            async with aclosing(merged(answers)) as batches:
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


def _pixel_bytes(request: Request) -> int:
    return sum({image.key: image.pixels.nbytes for _, image in request.spans}.values())


def _failure(output: Output) -> ApiError:
    if output.text:
        return ApiError(400, output.text)
    return ApiError(500, "The model's output was not finite. With float16 that is overflow: use --dtype bfloat16.")


@contextmanager
def _noting_errors(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.status = as_api_error(error).status
        raise

"""What every route that runs the model shares, whatever its wire format."""

import asyncio
import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import fastapi

from deployments.api.body import Body, Json, parse_json, read_body, validate
from deployments.api.counts import check_counts
from deployments.api.errors import ApiError, as_api_error, unavailable
from deployments.api.openai.fields.content import Prompt
from deployments.api.streaming import QUIET_SECONDS, Batch, EventStream, kept_alive, merged, prepend
from deployments.ingress.admission import Admission
from deployments.ingress.budget import Budget, Rank
from deployments.ingress.prepare import Prepared, Preparer
from deployments.ingress.threads import aside_if_large
from deployments.settings.definition import REQUEST_OVERHEAD_BYTES, Settings
from deployments.telemetry.record import Record
from deployments.telemetry.requests import RequestObserver
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.prompt.options import Options
from engine.tokenizer import Tokenizer
from engine.types import Limits, Output, Request, Sampling

_SEED_STEP = 0x9E3779B97F4A7C15  # so that the choices of one seed are not those of the next
_BYTES_PER_TOKEN = 16  # an id and three positions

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
        self.admission = Admission(settings)
        self._grammar_threads = ThreadPoolExecutor(2, "grammar")
        self.stopping = False

    @asynccontextmanager
    async def accept(self, http: fastapi.Request) -> AsyncIterator["Exchange"]:
        async with AsyncExitStack() as held:
            record = held.enter_context(self._observer.observe(http.scope["route"].path, http.headers))
            held.enter_context(_noting_errors(record))
            self.authorize(http)
            self._refuse_if_stopping()
            held.enter_context(self.admission.slot())
            yield Exchange(self, http, record, held)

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


class Exchange:
    """One HTTP request that holds a slot."""

    def __init__(self, service: Service, http: fastapi.Request, record: Record, held: AsyncExitStack) -> None:
        self.service, self.record, self._http, self._held = service, record, http, held
        self._bytes = self._body_bytes = 0
        held.callback(self._hold, 0)
        self._hold(REQUEST_OVERHEAD_BYTES)

    def _hold(self, size: int) -> None:
        self.service.admission.trade_bytes(self._bytes, size)
        self._bytes = size

    async def body(self, kind: type[Body] | Callable[[Any], type[Body]]) -> Body:
        """`kind` may be a function of the JSON. Drop the result once it is prepared: it can hold megabytes."""
        settings = self.service.settings

        def parse(body: bytes) -> Body:
            data = parse_json(body, settings.max_json_values)
            check_counts(data, settings)
            return validate(kind if isinstance(kind, type) else kind(data), data)

        body = await read_body(
            self._http, settings.payload_limit, lambda size: self._hold(REQUEST_OVERHEAD_BYTES + size)
        )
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
        self._hold(self._bytes + prepared.file_bytes + _BYTES_PER_TOKEN * prepared.prompt_tokens)
        return prepared

    async def whole(self, prompts: Sequence[Prepared], n: int) -> list[list[Output]]:
        """The outputs of `n` answers to each prompt, numbered prompt by prompt."""
        answers: list[list[Output]] = [[] for _ in range(len(prompts) * n)]
        async with aclosing(self._generate(prompts, n, stream=False)) as batches:
            async for index, outputs in batches:
                answers[index] += outputs
        return answers

    async def stream(
        self,
        prompts: Sequence[Prepared],
        n: int,
        events: Callable[[AsyncIterator[Batch]], AsyncIterator[str]],
        error_body: Callable[[ApiError], Json] = ApiError.body,
        headers: Mapping[str, str] | None = None,
    ) -> fastapi.Response:
        """`events` yields text for each batch, if only "". An error ends the stream with `error_body` as an event."""
        batches = await self._held.enter_async_context(aclosing(self._generate(prompts, n, stream=True)))
        first = await anext(batches)  # once the stream has begun, its status can no longer change
        return EventStream(kept_alive(events(prepend(first, batches)), error_body), self._held.pop_all(), headers)

    async def _generate(self, prompts: Sequence[Prepared], n: int, stream: bool) -> AsyncGenerator[Batch, None]:
        """While the request waits its turn, this yields empty batches, which keep a stream alive."""
        admission = self.service.admission
        rank, rules = admission.rank(prompts[0].priority), prompts[0].sampling
        self._hold(self._bytes + len(rules.grammar or "") + len(rules.fallback_grammar or ""))
        with _noting_errors(self.record), ExitStack() as claims:  # errors here too, since a stream makes them events
            if pixels := admission.pixel_claim(n * sum(prompt.pixel_bytes for prompt in prompts)):  # Ray copies them
                async with aclosing(self._wait(claims, admission.pixels, pixels, rank)) as waiting:
                    async for batch in waiting:
                        yield batch
            requests = await self._decode(prompts, n)
            async with aclosing(self._wait(claims, admission.places, len(requests), rank)) as waiting:
                async for batch in waiting:
                    yield batch
            async with aclosing(self._answer(requests, stream)) as batches:
                async for batch in batches:
                    yield batch

    async def _wait(self, claims: ExitStack, budget: Budget, amount: int, rank: Rank) -> AsyncGenerator[Batch, None]:
        admission, granted = self.service.admission, claims.enter_context(budget.claim(amount, rank))
        admission.waiting += 1
        try:
            while not granted.done():
                self.record.enter("queue")
                yield 0, []
                await asyncio.wait([granted], timeout=QUIET_SECONDS + 0.1)
        finally:
            admission.waiting -= 1
        granted.result()

    async def _decode(self, prompts: Sequence[Prepared], n: int) -> list[Request]:
        self.record.enter("prepare")
        finished = [await self.service.preparer.finish(prompt, self.record) for prompt in prompts]
        self._hold(self._bytes - sum(prompt.file_bytes for prompt in prompts))
        return [replace(request, sampling=rules) for request in finished for rules in choices(request.sampling, n)]

    async def _answer(self, requests: Sequence[Request], stream: bool) -> AsyncGenerator[Batch, None]:
        record, unfinished, lengths = self.record, len(requests), [0] * len(requests)
        record.enter("queue")
        answers = [
            self.service.model.generate(replace(request, id=f"{record.id}-{index}"), stream, record)
            for index, request in enumerate(requests)
        ]
        try:
            async with aclosing(merged(answers)) as batches:
                async for index, outputs in batches:
                    lengths[index] += len(outputs)
                    record.longest_answer = max(record.longest_answer, lengths[index])
                    reason = outputs[-1].finish_reason if outputs else None
                    if reason == "error":
                        yield index, outputs[:-1]
                        raise _failure(outputs[-1])
                    if reason and not (unfinished := unfinished - 1):
                        record.status, record.finish_reason = 200, reason
                    yield index, outputs
        except ApiError as error:
            if error.status == 503 and error.retry:  # it is not about this request
                self.service.admission.turn_away(str(error))
            raise


def choices(sampling: Sampling, count: int) -> list[Sampling]:
    """Copies that sample differently. The first is what a request for one answer would have."""
    return [replace(sampling, seed=sampling.seed + i * _SEED_STEP) for i in range(count)]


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

"""`Exchange`: one caller's request, from its admission to the last event of its answers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from deployments.ingress.errors import ApiError, as_api_error, wrong_task
from deployments.ingress.prepare import Prepared
from deployments.settings.definition import REQUEST_OVERHEAD_BYTES
from deployments.telemetry.record import Inference, Record
from engine.errors import RequestError
from engine.output.events import Answer, Event, collect
from engine.output.parser import OutputParser
from engine.output.repair import Repair, check_streamable
from engine.prompt.builder import with_adapter
from engine.prompt.chat import Chat
from engine.prompt.encoding import Tokenized
from engine.prompt.options import Options
from engine.types import Output, Request, Sampling, StoredAdapter

if TYPE_CHECKING:
    from deployments.ingress.service import Service

QUIET_SECONDS = 10  # the longest that a stream goes without a batch, if only an empty one
MAX_POOLED_TOKENS = 2**22  # in all the prompts of one retrieval request
MAX_POOLED_VALUES = 2**24  # in their vectors, where each token gets one
_SEED_STEP = 0x9E3779B97F4A7C15  # so that the choices of one seed are not those of the next
_BYTES_PER_TOKEN = 16  # an id and three positions
_BYTES_PER_LISTED_ID = 48  # a Python integer, in the body's list and in the request's
_TRACED_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed")

# An answer's number and what it has gained, which may be nothing. Answers are numbered prompt by prompt.
Events = tuple[int, list[Event]]
_Outputs = tuple[int, list[Output]]


class Exchange:
    """A wire format calls `prepare` for each prompt, and then `whole` or `stream`.

    For a retrieval model, it calls `prepare_for_pooling` and then `pool`.
    """

    def __init__(self, service: "Service", record: Record, held: AsyncExitStack) -> None:
        self.service, self.record, self.held = service, record, held
        self._bytes = self.body_bytes = 0
        self._adapter: StoredAdapter | None = None
        held.callback(self._hold, 0)
        self.hold_body(0)

    def hold_body(self, size: int) -> None:
        """Serve keeps the part of a body that arrived last, which may be all of it, until the request ends."""
        self.body_bytes = size
        self._hold(REQUEST_OVERHEAD_BYTES + size)

    def _hold(self, size: int) -> None:
        self.service.admission.trade_bytes(self._bytes, size)
        self._bytes = size

    @contextmanager
    def _downloads(self) -> Iterator[Callable[[int], None]]:
        """Files count against the ingress's memory as they arrive. The function takes each part's size."""
        total = 0

        def hold(size: int) -> None:
            nonlocal total
            self._hold(self._bytes + size)
            total += size

        try:
            yield hold
        finally:
            self._hold(self._bytes - total)

    def _note_inference(self, operation: str, options: Options) -> None:
        given = {name: value for name in _TRACED_OPTIONS if (value := getattr(options, name)) is not None}
        self.record.inference = Inference(operation, options.adapter_id or self.service.settings.model_names[0], given)

    async def tokenize(self, chat: Chat) -> Tokenized:
        with self._downloads() as hold:
            return await self.service.preparer.tokenize(chat, hold)

    async def adapter(self, name: str | None) -> StoredAdapter | None:
        """Looks up an adapter that was loaded while serving. All of the exchange's prompts keep it to their ends."""
        if name is None or name in self.service.spec.adapters or not (adapters := self.service.adapters):
            return None
        if not (self._adapter and self._adapter.name == name):
            self._adapter = await adapters.find(name)
            self.held.enter_context(adapters.using(self._adapter))
        return self._adapter

    async def prepare(self, chat: Chat, options: Options) -> Prepared:
        """Keep no reference to the chat: its URLs may hold megabytes of base64, and the request may wait long."""
        settings = self.service.settings
        if self.service.spec.pooling:
            raise wrong_task(
                self.service.spec.task, "It generates no text. Use /v1/embeddings, /v1/rerank or /pooling."
            )
        if len(options.stops) > (most := settings.max_stop_sequences):
            raise RequestError(
                f"stop has {len(options.stops)} strings; the limit is {most} (--max-stop-sequences).", "stop"
            )
        if max(map(len, options.stops), default=0) > (most := settings.max_stop_length):
            raise RequestError(f"A stop string is longer than the limit of {most} (--max-stop-length).", "stop")
        if stored := await self.adapter(options.adapter_id):
            options = replace(options, adapter_id=None)
        options.check(self.service.spec, chat.needs_grammar)
        self._note_inference("text_completion" if chat.form == "raw" else "chat", options)
        self.record.enter("wait")
        limits = await self.service.model.limits()
        with self._downloads() as hold:
            prepared = await self.service.preparer.prepare(chat, options, limits, self.record, hold)
        prepared.request = with_adapter(prepared.request, stored)
        self._hold(self._bytes + _held_bytes(prepared))
        return prepared

    async def prepare_for_pooling(self, chats: Sequence[Chat], options: Options) -> list[Prepared]:
        spec = self.service.spec
        most = MAX_POOLED_VALUES // spec.pooled_size if spec.task == "token-embed" else MAX_POOLED_TOKENS

        def check(record: Record) -> None:
            if record.prompt_tokens > most:
                raise RequestError(f"The inputs together have more than {most} tokens. Send them in several requests.")

        if stored := await self.adapter(options.adapter_id):
            options = replace(options, adapter_id=None)
        options.check(spec)
        self._note_inference("rerank" if spec.task == "rerank" else "embeddings", options)
        self.record.enter("wait")
        limits = await self.service.model.limits()
        with self._downloads() as hold:
            prompts = await self.service.preparer.prepare_all(chats, options, limits, self.record, check, hold)
        for prepared in prompts:
            prepared.request = with_adapter(prepared.request, stored)
        rows = self.record.prompt_tokens if spec.task == "token-embed" else len(prompts)
        self._hold(self._bytes + sum(map(_held_bytes, prompts)) + 4 * rows * spec.pooled_size)
        return prompts

    async def pool(self, prompts: Sequence[Prepared]) -> list[Output]:
        """Each prompt's only output. Each waits its own turn, so later images are decoded while earlier ones run."""
        outputs: dict[int, Output] = {}
        at_once = asyncio.Semaphore(self.service.admission.places.size)

        async def one(index: int) -> AsyncGenerator[list[Output], None]:
            async with at_once, aclosing(self._generate([prompts[index]], 1, False, index)) as batches:
                async for _, new in batches:
                    yield new

        async with aclosing(_merged([one(index) for index in range(len(prompts))])) as batches:
            async for index, new in batches:
                if new:
                    outputs[index] = new[-1]
                self.record.status = 200 if len(outputs) == len(prompts) else None
        return [outputs[index] for index in range(len(prompts))]

    async def whole(self, prompts: Sequence[Prepared], n: int) -> list[Answer]:
        """`n` answers to each prompt."""
        parsers = _parsers(prompts, n)
        outputs: list[list[Output]] = [[] for _ in parsers]
        async with aclosing(self._generate(prompts, n, stream=False)) as batches:
            async for index, new in batches:
                outputs[index] += new
        return await asyncio.to_thread(lambda: [collect(p.parse(o)) for p, o in zip(parsers, outputs, strict=True)])

    async def stream(self, prompts: Sequence[Prepared], n: int) -> AsyncIterator[Events]:
        """Returns once the request is queued, so that a refusal up to then can still set the response's status."""
        check_streamable(prompts[0].request)
        batches = await self.held.enter_async_context(aclosing(self._generate(prompts, n, stream=True)))
        first, parsers = await anext(batches), _parsers(prompts, n)

        async def events() -> AsyncIterator[Events]:
            yield first[0], parsers[first[0]].parse(first[1])
            async for index, outputs in batches:
                yield index, parsers[index].parse(outputs)

        return events()

    async def _generate(
        self, prompts: Sequence[Prepared], n: int, stream: bool, first: int = 0
    ) -> AsyncGenerator[_Outputs, None]:
        """While the request waits its turn, this yields empty batches, which keep a stream alive.

        `first` numbers the answers apart from those of the exchange's other calls.
        """
        admission, self.record.choices = self.service.admission, n
        pixel_bytes = n * sum(each.pixel_bytes for each in prompts)  # Ray copies the pixels for each answer
        with noting_errors(self.record), ExitStack() as claims:  # a stream's errors never reach `accept`
            with closing(admission.turn(claims, len(prompts) * n, pixel_bytes, prompts[0].request.priority)) as waits:
                for granted in waits:
                    while not granted.done():
                        self.record.enter("queue")
                        yield 0, []
                        await asyncio.wait([granted], timeout=QUIET_SECONDS + 0.1)
                    granted.result()
            async with aclosing(self._answer(await self._decode(prompts, n), stream, first)) as batches:
                async for batch in batches:
                    yield batch

    async def _decode(self, prompts: Sequence[Prepared], n: int) -> list[Request]:
        self.record.enter("prepare")
        finished = [await self.service.preparer.finish(prompt, self.record) for prompt in prompts]
        self._hold(self._bytes - sum(prompt.file_bytes for prompt in prompts))
        return [replace(request, sampling=params) for request in finished for params in choices(request.sampling, n)]

    async def _answer(self, requests: Sequence[Request], stream: bool, first: int) -> AsyncGenerator[_Outputs, None]:
        record, unfinished, lengths = self.record, len(requests), [0] * len(requests)
        record.enter("queue")
        named = (replace(request, id=f"{record.id}-{index}") for index, request in enumerate(requests, first))
        generate = self.service.model.generate
        answers = [self._repaired(r) if r.sampling.repetition_retries else generate(r, stream, record) for r in named]
        try:
            async with aclosing(_merged(answers)) as batches:
                async for index, outputs in batches:
                    lengths[index] += len(outputs) + sum(outputs[-1].discarded if outputs else ())
                    record.longest_answer = max(record.longest_answer, lengths[index])
                    record.note_outputs(first + index, outputs)
                    reason = outputs[-1].finish_reason if outputs else None
                    if reason == "error":
                        yield index, outputs[:-1]
                        raise _failure(outputs[-1])
                    record.repetition_stops += reason == "repetition"
                    if reason and not (unfinished := unfinished - 1):
                        record.status, record.finish_reason = 200, reason
                    yield index, outputs
        except ApiError as error:
            if error.status == 503 and error.retry:  # it is not about this request
                self.service.admission.turn_away(str(error))
            raise

    async def _repaired(self, request: Request) -> AsyncGenerator[list[Output], None]:
        """Yields the answer in one batch, since any of its tokens may be taken back until it ends."""
        repair, record = Repair(request), self.record
        while repair.attempt:
            async with aclosing(self.service.model.generate(repair.attempt, False, record)) as batches:
                repair.record([output async for batch in batches for output in batch])
            if repair.attempt:
                record.note_retry(repair.discarded[-1])
        yield repair.outputs


def _held_bytes(prepared: Prepared) -> int:
    params, tokens = prepared.request.sampling, len(prepared.request.token_ids)
    grammars = len(params.grammar or "") + len(params.fallback_grammar or "")
    listed = len(params.allowed_token_ids) + len(params.stop_token_ids) + sum(map(len, params.bad_words))
    readout = 0 if params.prompt_logprobs is None else 8 * (1 + params.prompt_logprobs) * tokens
    return prepared.file_bytes + _BYTES_PER_TOKEN * tokens + grammars + _BYTES_PER_LISTED_ID * listed + readout


def _parsers(prompts: Sequence[Prepared], n: int) -> list[OutputParser]:
    return [OutputParser(prompt.request) for prompt in prompts for _ in range(n)]


def choices(sampling: Sampling, count: int) -> list[Sampling]:
    """Copies that sample differently. The first is what a request for one answer would have.

    Only the first computes the prompt's log-probabilities, so the others can start from the prefix cache.
    """
    others = (replace(sampling, seed=sampling.seed + i * _SEED_STEP, prompt_logprobs=None) for i in range(1, count))
    return [sampling, *others]


def _failure(output: Output) -> ApiError:
    if output.text:
        return ApiError(400, output.text)
    return ApiError(500, "The model's output was not finite. With float16 that is overflow: use --dtype bfloat16.")


@contextmanager
def noting_errors(record: Record) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record.status = as_api_error(error).status
        raise


async def _merged(answers: list[AsyncGenerator[list[Output], None]]) -> AsyncGenerator[_Outputs, None]:
    if len(answers) == 1:  # without a task for each batch
        async with aclosing(answers[0]):
            async for outputs in answers[0]:
                yield 0, outputs
        return

    arrived: asyncio.Queue[_Outputs | Exception | None] = asyncio.Queue()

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

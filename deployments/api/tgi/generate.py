"""`POST /generate`, `/generate_stream` and `/`."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from fastapi import Response

from deployments.api.http.raw_prompt import raw_chats
from deployments.api.http.streaming import EventStream, sse
from deployments.api.http.timing_headers import closing_headers, opening_headers
from deployments.api.tgi.errors import in_tgi_terms
from deployments.api.tgi.replies import GenerateResponse, StreamResponse
from deployments.api.tgi.request import GenerateRequest
from deployments.api.tgi.transcript import Transcript
from deployments.ingress.exchange import Events, Exchange, choices
from deployments.ingress.prepare import Prepared
from engine.errors import RequestError
from engine.output.events import Answer
from engine.tokenizer import Tokenizer
from engine.types import Output

# TGI checks only so much of max_new_tokens against the context, and past that writes until the context is full.
_PROMISED_TOKENS = 1024


async def answer_generate(exchange: Exchange, body: GenerateRequest, stream: bool, in_a_list: bool = False) -> Response:
    service, parameters, characters = exchange.service, body.parameters, len(body.inputs)
    if parameters.best_of > (most := service.settings.max_best_of):
        raise RequestError(f"best_of is {parameters.best_of}; the limit is {most} (--max-best-of).", "best_of")
    if parameters.best_of > 1 and stream:
        raise RequestError("best_of above 1 cannot be streamed.", "best_of")
    prepared = await _prepare(exchange, body, logprobs=stream or parameters.details or parameters.best_of > 1)
    prefix = body.inputs if parameters.return_full_text else ""
    body.inputs = ""  # it may hold megabytes of base64, and the request may wait long
    reply = _Generation(service.tokenizer, prepared, prefix, parameters.details)
    if stream:
        chunks = reply.chunks(await exchange.stream([prepared], 1))
        return EventStream(exchange, chunks, in_tgi_terms, opening_headers(exchange, characters))
    answers = await exchange.whole([prepared], parameters.best_of)

    def respond() -> Response:
        whole, generated_tokens = reply.whole(answers)
        headers = closing_headers(exchange, characters, generated_tokens)
        return Response(json.dumps([whole] if in_a_list else whole), 200, headers, "application/json")

    return await asyncio.to_thread(respond)


async def _prepare(exchange: Exchange, body: GenerateRequest, logprobs: bool) -> Prepared:
    service, parameters, wanted = exchange.service, body.parameters, body.parameters.max_new_tokens
    [chat] = raw_chats({"inputs": body.inputs}, service.settings.max_images)
    answer_format = parameters.grammar.as_format() if parameters.grammar else None
    chat = replace(chat, truncate=parameters.truncate, format=answer_format)
    options = replace(parameters.options(logprobs), max_tokens=wanted and min(wanted, _PROMISED_TOKENS))
    try:
        prepared = await exchange.prepare(chat, options)
    except RequestError as error:
        raise type(error)(str(error).replace("max_tokens", "max_new_tokens"), error.param) from None
    if wanted and wanted > _PROMISED_TOKENS:
        room = (await service.model.limits()).max_total_tokens - len(prepared.request.token_ids)
        sampling = replace(prepared.request.sampling, max_tokens=min(wanted, room), clip_max_tokens=True)
        prepared.request, exchange.record.max_tokens = replace(prepared.request, sampling=sampling), sampling.max_tokens
    return prepared


@dataclass(frozen=True)
class _Generation:
    tokenizer: Tokenizer
    prepared: Prepared
    prefix: str
    with_details: bool

    def whole(self, answers: list[Answer]) -> tuple[GenerateResponse, int]:
        """Also the number of tokens in the answer that it chose."""
        transcripts = [
            Transcript(each, self.tokenizer) for each in choices(self.prepared.request.sampling, len(answers))
        ]
        for transcript, answer in zip(transcripts, answers, strict=True):
            for output in answer.outputs:
                transcript.add(output)
        best, *others = sorted(transcripts, key=Transcript.mean_logprob, reverse=True)
        response: GenerateResponse = {"generated_text": self.prefix + best.text}
        if self.with_details:
            response["details"] = {**best.details()}
            if others:
                response["details"]["best_of_sequences"] = [
                    {"generated_text": self.prefix + other.text, **other.details()} for other in others
                ]
        if self.prepared.media:
            response["media"] = self.prepared.media
        return response, len(best.tokens)

    async def chunks(self, batches: AsyncIterator[Events]) -> AsyncIterator[str]:
        transcript = Transcript(self.prepared.request.sampling, self.tokenizer)
        async for _, events in batches:
            yield "".join(sse(self._step(transcript, event)) for event in events if isinstance(event, Output))

    def _step(self, answer: Transcript, output: Output) -> StreamResponse:
        answer.add(output)
        index = len(answer.tokens)
        step: StreamResponse = {"index": index, "token": answer.tokens[-1], "generated_text": None, "details": None}
        if output.top_logprobs:
            step["top_tokens"] = answer.top_tokens.pop()
        if index == 1 and self.prepared.media:
            step["media"] = self.prepared.media
        if output.finish_reason:
            step["generated_text"] = self.prefix + answer.text
            if self.with_details:
                step["details"] = {**answer.ending(), "input_length": len(self.prepared.request.token_ids)}
        return step

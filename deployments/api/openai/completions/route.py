"""`POST /v1/completions`."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, Response

from deployments.api.http.body import Json
from deployments.api.http.routing import Accepted
from deployments.api.http.streaming import EventStream, sse
from deployments.api.http.timing_headers import closing_headers, opening_headers
from deployments.api.openai.completions.choice import ChoiceWriter
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.openai.envelope import reply_head, stream_ending, total_usage
from deployments.api.openai.errors import in_openai_terms
from deployments.ingress.exchange import Events, Exchange
from deployments.ingress.prepare import Prepared
from engine.errors import RequestError
from engine.output.events import Answer, Finish, Usage
from engine.tokenizer import Tokenizer
from engine.types import Output

_EXAMPLE = {"prompt": "The capital of France is", "max_tokens": 16}


async def completions(body: Annotated[CompletionRequest, Body(examples=[_EXAMPLE])], exchange: Accepted) -> Response:
    """Continue one text or several, without the chat template."""
    service = exchange.service
    head = reply_head(f"cmpl-{exchange.record.id}", body.resolve(service.spec.adapters, service.settings))
    prepared, characters = await _prepare(exchange, body), sum(map(len, body.prompt))
    response = _CompletionResponse(body, head | {"object": "text_completion"}, prepared, service.tokenizer)
    body.prompt = []  # they may hold megabytes of base64, and the request may wait long
    if body.stream:
        chunks = response.chunks(await exchange.stream(prepared, body.n))
        return EventStream(exchange, chunks, in_openai_terms, opening_headers(exchange, characters))
    answers = await exchange.whole(prepared, body.n)
    headers = closing_headers(exchange, characters, sum(len(answer.outputs) for answer in answers))
    return Response(
        await asyncio.to_thread(lambda: json.dumps(response.whole(answers))), 200, headers, "application/json"
    )


async def _prepare(exchange: Exchange, body: CompletionRequest) -> list[Prepared]:
    settings = exchange.service.settings
    if (count := len(body.prompt) * body.n) > (most := settings.max_client_batch_size):
        raise RequestError(f"The prompts times n are {count}; the limit is {most} (--max-client-batch-size).", "prompt")
    try:
        return [await exchange.prepare(chat, body.options()) for chat in body.as_chats(settings.max_images)]
    except RequestError as error:
        raise type(error)(str(error), "prompt" if error.param == "messages" else error.param) from None


class _CompletionResponse:
    def __init__(self, body: CompletionRequest, head: Json, prepared: list[Prepared], tokenizer: Tokenizer) -> None:
        self._body, self._head, self._undescribed, by_id = body, head, prepared, body.return_tokens_as_token_ids
        self._writers = [
            ChoiceWriter(i * body.n + j, text if body.echo else "", each.request.sampling, tokenizer, by_id)
            for i, (text, each) in enumerate(zip(body.prompt, prepared, strict=True))
            for j in range(body.n)
        ]

    def whole(self, answers: list[Answer]) -> Json:
        choices = [writer.write(a.outputs, a.finish) for writer, a in zip(self._writers, answers, strict=True)]
        return self._with(choices) | {"usage": total_usage([answer.finish.usage for answer in answers], self._body.n)}

    async def chunks(self, batches: AsyncIterator[Events]) -> AsyncIterator[str]:
        usage: dict[int, Usage] = {}
        async for index, events in batches:
            finish = next((event for event in events[-1:] if isinstance(event, Finish)), None)
            if finish:
                usage[index] = finish.usage
            outputs = (event for event in events if isinstance(event, Output))
            choices = [self._writers[index].write([o], finish if o.finish_reason else None) for o in outputs]
            yield "".join(sse(self._with([c])) for c in choices if c["text"] or c["finish_reason"] or c["logprobs"])
        yield stream_ending(self._head, usage if self._body.stream_options.include_usage else None, self._body.n)

    def _with(self, choices: list[Json]) -> Json:
        """Only the first reply describes the media."""
        media, self._undescribed = [item for each in self._undescribed for item in each.media], []
        return self._head | {"choices": choices} | ({"media": media} if media else {})

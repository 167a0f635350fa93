"""`POST /v1/completions`."""

import asyncio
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
from deployments.api.openai.prompt_logprobs import check_count, encode_prompt_logprobs, json_response
from deployments.ingress.exchange import Events, Exchange
from deployments.ingress.prepare import Prepared
from engine.errors import RequestError
from engine.output.events import Answer, Finish, Usage
from engine.output.readouts import prompt_logprobs
from engine.tokenizer import Tokenizer
from engine.types import Output

_EXAMPLE = {"prompt": "The capital of France is", "max_tokens": 16}


async def completions(body: Annotated[CompletionRequest, Body(examples=[_EXAMPLE])], exchange: Accepted) -> Response:
    """Continue one prompt or several, without the chat template."""
    service = exchange.service
    head = reply_head(f"cmpl-{exchange.record.id}", body.resolve(service.spec.adapters, service.settings))
    prepared, characters = await _prepare(exchange, body), sum(map(len, body.prompt))
    check_count(prepared, body.n)
    echoed = await asyncio.to_thread(_texts, body, service.tokenizer) if body.echo else [""] * len(prepared)
    response = _CompletionResponse(body, head | {"object": "text_completion"}, prepared, echoed, service.tokenizer)
    body.prompt = []  # they may hold megabytes of base64, and the request may wait long
    if body.stream:
        chunks = response.chunks(await exchange.stream(prepared, body.n))
        return EventStream(exchange, chunks, in_openai_terms, opening_headers(exchange, characters))
    answers = await exchange.whole(prepared, body.n)
    headers = closing_headers(exchange, characters, sum(len(answer.outputs) for answer in answers))
    whole = await asyncio.to_thread(lambda: json_response(response.whole(answers)))
    whole.headers.update(headers)
    return whole


def _texts(body: CompletionRequest, tokenizer: Tokenizer) -> list[str]:
    def decoded(token_ids: list[int]) -> str:
        kept = token_ids[-(body.truncate_prompt_tokens or 0) :]
        return b"".join(map(tokenizer.token_bytes, kept)).decode(errors="replace")

    return [each if isinstance(each, str) else decoded(each) for each in body.prompt]


async def _prepare(exchange: Exchange, body: CompletionRequest) -> list[Prepared]:
    settings = exchange.service.settings
    if (count := len(body.prompt) * body.n) > (most := settings.max_client_batch_size):
        raise RequestError(f"The prompts times n are {count}; the limit is {most} (--max-client-batch-size).", "prompt")
    try:
        return [await exchange.prepare(chat, body.options()) for chat in body.as_chats(settings.max_images)]
    except RequestError as error:
        raise type(error)(str(error), "prompt" if error.param == "messages" else error.param) from None


class _CompletionResponse:
    def __init__(
        self, body: CompletionRequest, head: Json, prepared: list[Prepared], echoed: list[str], tokenizer: Tokenizer
    ) -> None:
        self._body, self._head, self._undescribed, self._tokenizer = body, head, prepared, tokenizer
        self._requests = [each.request for each in prepared]
        self._writers = [
            ChoiceWriter(i * body.n + j, text, request, tokenizer, body)
            for i, (text, request) in enumerate(zip(echoed, self._requests, strict=True))
            for j in range(body.n)
        ]

    def whole(self, answers: list[Answer]) -> Json:
        choices, n = [], self._body.n
        for request, first in zip(self._requests, range(0, len(answers), n), strict=True):
            wanted = request.sampling.prompt_logprobs is not None
            found = prompt_logprobs(request, answers[first].outputs[-1]) if wanted else []
            listed = {"prompt_logprobs": encode_prompt_logprobs(found, self._tokenizer)} if wanted else {}
            for writer, answer in zip(self._writers[first : first + n], answers[first : first + n], strict=True):
                choices.append(writer.write(answer.outputs, answer.finish, found) | listed)
        return self._with(choices) | {"usage": total_usage([answer.finish.usage for answer in answers], self._body.n)}

    async def chunks(self, batches: AsyncIterator[Events]) -> AsyncIterator[str]:
        usage: dict[int, Usage] = {}
        async for index, events in batches:
            finish = next((event for event in events[-1:] if isinstance(event, Finish)), None)
            if finish:
                usage[index] = finish.usage
            outputs = (event for event in events if isinstance(event, Output))
            choices = [self._writers[index].write([o], finish if o.finish_reason else None) for o in outputs]
            said = (c for c in choices if c["text"] or c["finish_reason"] or c["logprobs"] or "token_ids" in c)
            yield "".join(sse(self._with([choice])) for choice in said)
        yield stream_ending(self._head, usage if self._body.stream_options.include_usage else None, self._body.n)

    def _with(self, choices: list[Json]) -> Json:
        """Only the first reply describes the media."""
        media, self._undescribed = [item for each in self._undescribed for item in each.media], []
        return self._head | {"choices": choices} | ({"media": media} if media else {})

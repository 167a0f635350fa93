"""From a completion request to its response, whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

import fastapi

from deployments.api.body import event
from deployments.api.openai.chat.response import FINGERPRINT
from deployments.api.openai.completions.choice import ChoiceWriter
from deployments.api.openai.completions.replies import Completion, CompletionChoice
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.openai.usage import UsageCounter
from deployments.api.raw_prompt import raw_prompts
from deployments.api.streaming import Batch
from deployments.api.timing_headers import closing_headers, opening_headers
from deployments.ingress.prepare import Prepared
from deployments.ingress.service import Exchange
from engine.errors import RequestError
from engine.prompt.grammar.formats import compile_constraint
from engine.types import Output


async def answer_completion(exchange: Exchange, body: CompletionRequest) -> fastapi.Response:
    model_name = body.choose_model(exchange.service.spec.adapters, exchange.service.settings)
    prepared = await _prepare(exchange, body)
    reply = _Reply(exchange, body, prepared, model_name)
    characters = sum(map(len, body.prompt))
    body.prompt = []  # they may hold megabytes of base64, and the request may wait long
    if body.stream:
        events = partial(reply.events, include_usage=body.stream_options.include_usage)
        return await exchange.stream(prepared, body.n, events, headers=opening_headers(exchange, characters))
    answers = await exchange.whole(prepared, body.n)
    headers = closing_headers(exchange, characters, sum(map(len, answers)))
    text = await asyncio.to_thread(lambda: json.dumps(reply.whole(answers)))
    return fastapi.Response(text, 200, headers, "application/json")


async def _prepare(exchange: Exchange, body: CompletionRequest) -> list[Prepared]:
    service, settings = exchange.service, exchange.service.settings
    if body.n > (most := settings.max_best_of):
        raise RequestError(f"n is {body.n}; the limit is {most} (--max-best-of).", "n")
    if (count := len(body.prompt) * body.n) > (most := settings.max_client_batch_size):
        raise RequestError(f"The prompts times n are {count}; the limit is {most} (--max-client-batch-size).", "prompt")
    texts = {f"prompt[{index}]": text for index, text in enumerate(body.prompt)}
    prompts = raw_prompts(texts, settings.max_images, body.truncate_prompt_tokens)
    constraint = body.constraint()
    options = body.options(await service.compiling(compile_constraint, constraint) if constraint else None)
    try:
        return [await exchange.prepare(replace(prompt, media=body.mm_processor_kwargs), options) for prompt in prompts]
    except RequestError as error:
        raise type(error)(str(error), "prompt" if error.param == "messages" else error.param) from None


class _Reply:
    """Choices are numbered prompt by prompt."""

    def __init__(self, exchange: Exchange, body: CompletionRequest, prepared: list[Prepared], model_name: str) -> None:
        self._record, self._created = exchange.record, int(time.time())
        self._model, self._undescribed = model_name, prepared
        self._usage = UsageCounter(self._record.prompt_tokens, body.n)
        tokenizer, by_id = exchange.service.tokenizer, body.return_tokens_as_token_ids
        self._writers = [
            ChoiceWriter(i * body.n + j, text if body.echo else "", each.sampling, tokenizer, by_id)
            for i, (text, each) in enumerate(zip(body.prompt, prepared, strict=True))
            for j in range(body.n)
        ]

    def whole(self, answers: list[list[Output]]) -> Completion:
        written = [writer.write(outputs) for writer, outputs in zip(self._writers, answers, strict=True)]
        for index, outputs in enumerate(answers):
            self._usage.add(index, outputs)
        return {**self._completion(written), "usage": self._usage.total()}

    async def events(self, batches: AsyncIterator[Batch], include_usage: bool) -> AsyncIterator[str]:
        async for index, outputs in batches:
            self._usage.add(index, outputs)
            parts = [self._writers[index].write([output]) for output in outputs]
            shown = [part for part in parts if part["text"] or part["finish_reason"] or part["logprobs"]]
            yield "".join(event({**self._completion([part])}) for part in shown)
        usage = event({**self._completion([]), "usage": self._usage.total()}) if include_usage else ""
        yield usage + "data: [DONE]\n\n"

    def _completion(self, parts: list[CompletionChoice]) -> Completion:
        """Only the first one has the media."""
        completion: Completion = {
            "id": f"cmpl-{self._record.id}",
            "object": "text_completion",
            "created": self._created,
            "model": self._model,
            "system_fingerprint": FINGERPRINT,
            "choices": parts,
        }
        if media := [item for each in self._undescribed for item in each.media]:
            completion["media"] = media
        self._undescribed = []
        return completion

"""`POST /v1/responses`."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import Body, Response

from deployments.api.http.boxes import BoxLister
from deployments.api.http.routing import Accepted
from deployments.api.http.streaming import EventStream
from deployments.api.openai.errors import in_openai_terms
from deployments.api.openai.responses.errors import renamed
from deployments.api.openai.responses.logprobs import TextLogprobs
from deployments.api.openai.responses.output import OutputItems
from deployments.api.openai.responses.request import ResponseRequest
from deployments.api.openai.responses.response import ResponseWriter, encoded_head
from deployments.ingress.errors import ApiError
from deployments.ingress.exchange import Exchange
from deployments.ingress.prepare import Prepared
from deployments.ingress.threads import aside_if_large
from engine.errors import RequestError

_EXAMPLE = {"instructions": "Be brief.", "input": "What is the capital of France?", "max_output_tokens": 16}


async def responses(body: Annotated[ResponseRequest, Body(examples=[_EXAMPLE])], exchange: Accepted) -> Response:
    """Answer a conversation in the format of OpenAI's Responses API. Nothing is stored between requests."""
    try:
        writer, prepared = await _prepare(body, exchange)
        if body.stream:
            return EventStream(exchange, writer.events(await exchange.stream([prepared], 1)), in_openai_terms)
        [answer] = await exchange.whole([prepared], 1)
    except (ApiError, RequestError) as error:
        raise renamed(error) from None
    return Response(await asyncio.to_thread(writer.whole, answer), media_type="application/json")


async def _prepare(body: ResponseRequest, exchange: Exchange) -> tuple[ResponseWriter, Prepared]:
    service = exchange.service
    model = body.resolve(service.spec.adapters, service.settings)
    translate = partial(body.as_chat, service.settings.max_video_frames)
    prepared = await exchange.prepare(await aside_if_large(exchange.body_bytes, translate), body.options())
    head = encoded_head(f"resp_{exchange.record.id}", model, body.echo())
    body.input, body.tools, body.instructions = [], [], None  # they may hold megabytes, and the request may wait long
    by_id = body.return_tokens_as_token_ids
    logprobs = TextLogprobs(prepared.request, service.tokenizer, by_id) if body.wants_logprobs else None
    output = OutputItems(logprobs, body.include_reasoning)
    return ResponseWriter(head, prepared, output, BoxLister(body, prepared, service)), prepared

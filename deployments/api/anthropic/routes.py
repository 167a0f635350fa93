"""Anthropic's routes."""

import asyncio
import json
from typing import Annotated

from fastapi import Body, Response
from fastapi.responses import JSONResponse

from deployments.api.anthropic.errors import AnthropicError, in_anthropic_terms
from deployments.api.anthropic.replies import MessageEvent, MessageReply, TokenCount
from deployments.api.anthropic.request import CountTokensRequest, MessagesRequest
from deployments.api.anthropic.response import MessageResponse
from deployments.api.http.boxes import BoxLister
from deployments.api.http.model_names import adapter_named
from deployments.api.http.routing import Accepted, api_router, streams
from deployments.api.http.streaming import EventStream
from deployments.ingress.threads import aside_if_large

# A red square of 28 by 28 pixels. It is inline, so that the example also works on a server with no network.
_PICTURE = {
    "type": "base64",
    "media_type": "image/png",
    "data": "iVBORw0KGgoAAAANSUhEUgAAABwAAAAcAQMAAABIw03XAAAAA1BMVEX/AAAZ4gk3"
    "AAAADElEQVR42mNgGDwAAACMAAG8DKgnAAAAAElFTkSuQmCC",
}
_CONTENT = [{"type": "image", "source": _PICTURE}, {"type": "text", "text": "What colour is this?"}]
_EXAMPLE = {"messages": [{"role": "user", "content": _CONTENT}]}

router = api_router("Anthropic", AnthropicError)


@router.post("/v1/messages", response_model=MessageReply, responses=streams(MessageEvent))
async def messages(
    body: Annotated[MessagesRequest, Body(examples=[_EXAMPLE | {"max_tokens": 16}])], exchange: Accepted
) -> Response:
    """Answer a conversation of text, images and documents."""
    settings, headers = exchange.service.settings, {"request-id": exchange.record.id}
    adapter = adapter_named(body.model, exchange.service.spec.adapters, settings)
    prepared = await exchange.prepare(await aside_if_large(exchange.body_bytes, body.as_chat), body.options(adapter))
    body.system, body.messages, body.tools = [], [], []  # they may hold megabytes, and the request may wait long
    response = MessageResponse(
        f"msg_{exchange.record.id}",
        adapter or settings.model_names[0],
        prepared,
        BoxLister(body, prepared, exchange.service),
        omit_thinking=body.thinking is not None and body.thinking.display == "omitted",
        cache_only=body.max_tokens == 0,
    )
    if body.stream:
        return EventStream(exchange, response.events(await exchange.stream([prepared], 1)), in_anthropic_terms, headers)
    [answer] = await exchange.whole([prepared], 1)
    # The JSON has ASCII escapes, since a call's input may hold text that UTF-8 cannot encode.
    text = await asyncio.to_thread(lambda: json.dumps(response.whole(answer)))
    return Response(text, headers=headers, media_type="application/json")


@router.post("/v1/messages/count_tokens", response_model=TokenCount)
async def count_tokens(body: Annotated[CountTokensRequest, Body(examples=[_EXAMPLE])], exchange: Accepted) -> Response:
    """How many tokens the same request's prompt has on /v1/messages. It may be longer than the context."""
    service = exchange.service
    await exchange.adapter(adapter_named(body.model, service.spec.adapters, service.settings))
    exchange.record.enter("prepare")
    count = len((await exchange.tokenize(await aside_if_large(exchange.body_bytes, body.as_chat))).ids)
    exchange.record.status, exchange.record.prompt_tokens = 200, count
    return JSONResponse({"input_tokens": count}, headers={"request-id": exchange.record.id})

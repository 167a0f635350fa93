"""`POST /v1/chat/completions`."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import Body, Response

from deployments.api.http.boxes import BoxLister
from deployments.api.http.routing import Accepted
from deployments.api.http.streaming import EventStream
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.chat.response import ChatResponse
from deployments.api.openai.envelope import reply_head
from deployments.api.openai.errors import in_openai_terms
from deployments.api.openai.prompt_logprobs import check_count, json_response
from deployments.ingress.threads import aside_if_large

# A red square of 28 by 28 pixels. It is inline, so that the example also works on a server with no network.
_PICTURE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAABwAAAAcAQMAAABIw03XAAAAA1BMVEX/AAAZ4gk3"
    "AAAADElEQVR42mNgGDwAAACMAAG8DKgnAAAAAElFTkSuQmCC"
)
_CONTENT = [{"type": "image_url", "image_url": {"url": _PICTURE}}, {"type": "text", "text": "What colour is this?"}]
CHAT_EXAMPLE = {"messages": [{"role": "user", "content": _CONTENT}], "max_tokens": 16}


async def chat_completions(body: Annotated[ChatRequest, Body(examples=[CHAT_EXAMPLE])], exchange: Accepted) -> Response:
    """Answer a conversation of text, images, video and documents."""
    service = exchange.service
    head = reply_head(f"chatcmpl-{exchange.record.id}", body.resolve(service.spec.adapters, service.settings))
    translate = partial(body.as_chat, service.settings.max_video_frames)
    prepared = await exchange.prepare(await aside_if_large(exchange.body_bytes, translate), body.options())
    check_count([prepared], 1)
    body.messages, body.tools = [], []  # they may hold megabytes, and the request may wait long
    response = ChatResponse(body, head, prepared, service.tokenizer, BoxLister(body, prepared, service))
    if body.stream:
        return EventStream(exchange, response.chunks(await exchange.stream([prepared], body.n)), in_openai_terms)
    answers = await exchange.whole([prepared], body.n)
    return await asyncio.to_thread(lambda: json_response(response.whole(answers)))

"""`POST /v1/chat/completions`."""

import asyncio
from functools import partial

import fastapi
from fastapi.responses import JSONResponse

from deployments.api.chat_request import ChatRequest
from deployments.api.chat_response import ChatResponse
from deployments.api.service import Exchange


async def answer_chat(exchange: Exchange, chat: ChatRequest) -> fastapi.Response:
    service, stream, include_usage = exchange.service, chat.stream, chat.stream_options.include_usage
    request, _ = await exchange.prepare(chat.prompt(), chat.options())
    chat.messages = []  # they may hold megabytes of base64, and the request may wait long
    response = ChatResponse(request, service.settings.model_id, service.tokenizer)
    if stream:
        return await exchange.stream([request], partial(response.events, include_usage=include_usage))
    [outputs] = await exchange.whole([request])
    return JSONResponse(await asyncio.to_thread(response.whole, outputs))

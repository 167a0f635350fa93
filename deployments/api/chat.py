"""`POST /v1/chat/completions`."""

import asyncio
from functools import partial

import fastapi
from fastapi.responses import JSONResponse

from deployments.api.chat_request import ChatRequest
from deployments.api.chat_response import ChatResponse, Expected
from deployments.api.prepare import Prepared
from deployments.api.service import Exchange, Service, choices
from deployments.api.structured import check_size, compile_constraint
from deployments.api.tools.grammar import compile_offer
from engine.errors import RequestError


async def answer_chat(exchange: Exchange, chat: ChatRequest) -> fastapi.Response:
    service = exchange.service
    if chat.n > (most := service.settings.max_best_of):
        raise RequestError(f"n is {chat.n}, but the limit is {most} (--max-best-of).", "n")
    chat.choose_adapter(service.spec.adapters, service.settings.model_id)
    prepared, expected = await _prepare(exchange, chat)
    chat.messages = []  # they may hold megabytes of base64, and the request may wait long
    requests = choices(prepared.request, chat.n)
    response = ChatResponse(prepared, chat.n, expected, chat.adapter_id or service.settings.model_id, service.tokenizer)
    if chat.stream:
        events = partial(response.events, include_usage=chat.stream_options.include_usage)
        return await exchange.stream(requests, events)
    return JSONResponse(await asyncio.to_thread(response.whole, await exchange.whole(requests)))


async def _prepare(exchange: Exchange, chat: ChatRequest) -> tuple[Prepared, Expected]:
    grammar = (
        await exchange.service.compiling(_grammar, chat) if chat.tools or chat.offer() or chat.constraint() else None
    )
    prompt = await exchange.reading_body(partial(chat.prompt, exchange.service.tokenizer.default_system))
    return await exchange.prepare(prompt, chat.options(grammar)), Expected(bool(chat.offer()), chat.has_fixed_form())


def _grammar(chat: ChatRequest, service: Service) -> str | None:
    if chat.tools:
        check_size([dict(tool.function) for tool in chat.tools], "tools", service.settings)
    constraint = chat.constraint()
    if offer := chat.offer():
        return compile_offer(offer, constraint, service)
    return compile_constraint(constraint, service) if constraint else None

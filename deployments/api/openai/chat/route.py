"""`POST /v1/chat/completions`."""

import asyncio
from dataclasses import replace
from functools import partial

import fastapi
from fastapi.responses import JSONResponse

from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.chat.response import ChatResponse, Expected
from deployments.ingress.prepare import Prepared
from deployments.ingress.service import Exchange, Service
from engine.errors import RequestError
from engine.prompt.grammar.formats import compile_constraint
from engine.prompt.grammar.rules import after_reasoning
from engine.prompt.grammar.tools import Grammars, compile_offer


async def answer_chat(exchange: Exchange, chat: ChatRequest) -> fastapi.Response:
    service = exchange.service
    if chat.n > (most := service.settings.max_best_of):
        raise RequestError(f"n is {chat.n}, but the limit is {most} (--max-best-of).", "n")
    model_name = chat.choose_model(service.spec.adapters, service.settings)
    prepared, expected = await _prepare(exchange, chat)
    chat.messages, chat.tools = [], []  # they may hold megabytes, and the request may wait long
    response = ChatResponse(exchange.record.id, prepared, chat.n, expected, model_name, service.tokenizer)
    if chat.stream:
        events = partial(response.events, include_usage=chat.stream_options.include_usage)
        return await exchange.stream([prepared], chat.n, events)
    return JSONResponse(await asyncio.to_thread(response.whole, await exchange.whole([prepared], chat.n)))


async def _prepare(exchange: Exchange, chat: ChatRequest) -> tuple[Prepared, Expected]:
    service, calls, fixed_form = exchange.service, bool(chat.offer()), chat.has_fixed_form()
    prompt = await exchange.reading_body(partial(chat.prompt, service.tokenizer.default_system))
    prepared = await exchange.prepare(prompt, chat.options())  # first, so that a prompt too long is refused quickly
    grammars = await service.compiling(_grammars, chat) if calls or fixed_form else Grammars()
    chat.options(grammars.wanted).check(service.spec)
    if prepared.thinking:
        grammars = Grammars(*(each and after_reasoning(each, service.tokenizer, not fixed_form) for each in grammars))
    prepared.sampling = replace(prepared.sampling, grammar=grammars.wanted, fallback_grammar=grammars.fallback)
    return prepared, Expected(calls, fixed_form, chat.include_reasoning, chat.return_tokens_as_token_ids)


def _grammars(chat: ChatRequest, service: Service) -> Grammars:
    constraint = chat.constraint()
    if offer := chat.offer():
        return compile_offer(offer, constraint, service)
    return Grammars(constraint and compile_constraint(constraint, service))

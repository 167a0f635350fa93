"""`POST /tokenize` and `/chat_tokenize`. Neither needs the model."""

import asyncio
import json
from collections.abc import Callable
from itertools import accumulate

import fastapi

from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.fields.content import Prompt
from deployments.api.raw_prompt import raw_prompts
from deployments.api.tgi.replies import ChatTokenizeResponse, SimpleToken
from deployments.api.tgi.request import TokenizeRequest
from deployments.ingress.service import Exchange


async def answer_tokenize(exchange: Exchange, body: TokenizeRequest) -> fastapi.Response:
    [prompt] = raw_prompts({"inputs": body.inputs}, exchange.service.settings.max_images)
    return await _answer(exchange, prompt, lambda text, tokens: tokens)


async def answer_chat_tokenize(exchange: Exchange, chat: ChatRequest) -> fastapi.Response:
    def prompt() -> Prompt:
        return chat.prompt(exchange.service.tokenizer.default_system)

    def shape(text: str, tokens: list[SimpleToken]) -> ChatTokenizeResponse:
        return {"tokenize_response": tokens, "templated_text": text}

    return await _answer(exchange, await asyncio.to_thread(prompt), shape)


async def _answer(
    exchange: Exchange, prompt: Prompt, shape: Callable[[str, list[SimpleToken]], object]
) -> fastapi.Response:
    exchange.record.enter("prepare")
    text, ids, offsets = await exchange.service.preparer.tokenize(prompt)

    def write() -> str:
        byte_at = [0, *accumulate(len(character.encode()) for character in text)]  # TGI counts bytes of UTF-8
        tokens = [
            SimpleToken(id=token_id, text=text[start:stop], start=byte_at[start], stop=byte_at[stop])
            for token_id, (start, stop) in zip(ids, offsets, strict=True)
        ]
        return json.dumps(shape(text, tokens))

    response = fastapi.Response(await asyncio.to_thread(write), media_type="application/json")
    exchange.record.status, exchange.record.prompt_tokens = 200, len(ids)
    return response

"""vLLM's bodies for `/tokenize`, and its `/detokenize`."""

import asyncio
from dataclasses import replace
from typing import Annotated, NotRequired

from fastapi import Body, Response
from fastapi.responses import JSONResponse
from pydantic import Field
from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.body import ApiObject
from deployments.api.http.raw_prompt import raw_chats
from deployments.api.http.routing import Accepted
from deployments.api.openai.chat.request import ChatRequest
from deployments.ingress.exchange import Exchange
from engine.errors import RequestError


class _TokenizeFields(ApiObject):
    return_token_strs: bool = False
    """Whether the reply also has each token as the vocabulary spells it."""


class TokenizePromptRequest(_TokenizeFields):
    prompt: str
    """The text, which gets no chat template. `![](url)` is an image."""
    add_special_tokens: bool = True
    """Whether the tokenizer adds its own tokens. Only those of embedding models have any."""


class TokenizeChatRequest(ChatRequest, _TokenizeFields):
    add_special_tokens: bool = False
    """Whether the tokenizer adds its own tokens. Only those of embedding models have any."""


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: NotRequired[list[str] | None]


class DetokenizeRequest(ApiObject):
    tokens: list[int] = Field(fail_fast=True)
    """The token ids."""


class Detokenized(TypedDict):
    prompt: str


async def count_tokens(body: TokenizePromptRequest | TokenizeChatRequest, exchange: Exchange) -> Response:
    service, settings = exchange.service, exchange.service.settings
    exchange.record.enter("prepare")
    if isinstance(body, TokenizeChatRequest):
        chat = await asyncio.to_thread(body.as_chat, settings.max_video_frames)
    else:
        [chat] = raw_chats({"prompt": body.prompt}, settings.max_images)
    ids = (await exchange.tokenize(replace(chat, add_special_tokens=body.add_special_tokens))).ids
    limits = await service.probe()
    longest = limits.max_total_tokens if limits else settings.max_total_tokens or service.spec.text.trained_length

    def write() -> Response:
        spellings = list(map(service.tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None
        return JSONResponse(Tokens(count=len(ids), max_model_len=longest, tokens=ids, token_strs=spellings))

    response = await asyncio.to_thread(write)
    exchange.record.status, exchange.record.prompt_tokens = 200, len(ids)
    return response


async def detokenize(
    body: Annotated[DetokenizeRequest, Body(examples=[{"tokens": [39, 72]}])], exchange: Accepted
) -> Response:
    """The text of some tokens, special ones included."""
    tokenizer, size = exchange.service.tokenizer, exchange.service.spec.text.vocab_size

    def write() -> Response:
        if (wrong := next((each for each in body.tokens if not 0 <= each < size), None)) is not None:
            raise RequestError(f"tokens has the id {wrong!s:.20}, but ids are from 0 to {size - 1}.", "tokens")
        text = b"".join(map(tokenizer.token_bytes, body.tokens)).decode(errors="replace")
        return JSONResponse(Detokenized(prompt=text))

    response = await asyncio.to_thread(write)
    exchange.record.status = 200
    return response

"""The routes that TGI shares with OpenAI or vLLM. They are here so that no wire format imports another."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Body, Response

from deployments.api.http.raw_prompt import raw_chats
from deployments.api.http.routing import Accepted, Authorized, api_router, streams
from deployments.api.http.shapes import VERSION
from deployments.api.openai.chat.replies import ChatCompletion, ChatCompletionChunk
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.chat.route import CHAT_EXAMPLE, chat_completions
from deployments.api.openai.completions.replies import TextCompletion
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.openai.completions.route import completions
from deployments.api.openai.errors import OpenAiError
from deployments.api.openai.tokenize import (
    Detokenized,
    TokenizeChatRequest,
    TokenizePromptRequest,
    Tokens,
    count_tokens,
    detokenize,
)
from deployments.api.tgi.replies import ChatTokenizeResponse, GenerateResponse, SimpleToken, StreamResponse, TgiError
from deployments.api.tgi.request import CompatGenerateRequest, TokenizeRequest
from deployments.api.tgi.routes import compat_generate
from deployments.api.tgi.tokenize import list_tokens

_tgi, _vllm = api_router("TGI", TgiError), api_router("vLLM", OpenAiError)


@_tgi.post(
    "/invocations",
    response_model=list[GenerateResponse] | ChatCompletion | TextCompletion,
    responses=streams(StreamResponse | ChatCompletionChunk | TextCompletion),
)
async def invocations(
    body: Annotated[CompatGenerateRequest | ChatRequest | CompletionRequest, Body(examples=[CHAT_EXAMPLE])],
    exchange: Accepted,
) -> Response:
    """For SageMaker: the same as /, /v1/chat/completions or /v1/completions, whichever the body suits."""
    if isinstance(body, ChatRequest):
        return await chat_completions(body, exchange)
    if isinstance(body, CompletionRequest):
        return await completions(body, exchange)
    return await compat_generate(body, exchange)


@_tgi.post("/tokenize", response_model=list[SimpleToken] | Tokens)
async def tokenize(
    body: Annotated[
        TokenizeRequest | TokenizePromptRequest | TokenizeChatRequest,
        Body(examples=[{"inputs": "Hi"}, {"prompt": "Hi"}, {"messages": CHAT_EXAMPLE["messages"]}]),
    ],
    exchange: Accepted,
) -> Response:
    """For TGI's `inputs`, the tokens with their offsets in bytes. For vLLM's `prompt` or `messages`, the token ids."""
    if not isinstance(body, TokenizeRequest):
        return await count_tokens(body, exchange)
    [chat] = raw_chats({"inputs": body.inputs}, exchange.service.settings.max_images)
    return await list_tokens(exchange, chat, lambda text, tokens: tokens)


@_tgi.post("/chat_tokenize", response_model=ChatTokenizeResponse)
async def chat_tokenize(body: Annotated[ChatRequest, Body(examples=[CHAT_EXAMPLE])], exchange: Accepted) -> Response:
    """A conversation as the model reads it, and its tokens."""
    chat = await asyncio.to_thread(body.as_chat, exchange.service.settings.max_video_frames)
    return await list_tokens(exchange, chat, lambda text, tokens: {"tokenize_response": tokens, "templated_text": text})


_vllm.post("/detokenize", response_model=Detokenized)(detokenize)


@_vllm.get("/version")
async def version(service: Authorized) -> dict[str, str]:
    """The version of this server, which is not one of vLLM's."""
    return {"version": VERSION}


router = APIRouter()
router.include_router(_tgi)
router.include_router(_vllm)

"""The two routes of TGI's that take OpenAI's bodies. They are here so that neither wire format imports the other."""

import asyncio
from typing import Annotated

from fastapi import Body, Response

from deployments.api.http.routing import Accepted, api_router, streams
from deployments.api.openai.chat.replies import ChatCompletion, ChatCompletionChunk
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.chat.route import CHAT_EXAMPLE, chat_completions
from deployments.api.openai.completions.replies import TextCompletion
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.openai.completions.route import completions
from deployments.api.tgi.replies import ChatTokenizeResponse, GenerateResponse, StreamResponse, TgiError
from deployments.api.tgi.request import CompatGenerateRequest
from deployments.api.tgi.routes import compat_generate
from deployments.api.tgi.tokenize import list_tokens

router = api_router("TGI", TgiError)


@router.post(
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


@router.post("/chat_tokenize", response_model=ChatTokenizeResponse)
async def chat_tokenize(body: Annotated[ChatRequest, Body(examples=[CHAT_EXAMPLE])], exchange: Accepted) -> Response:
    """A conversation as the model reads it, and its tokens."""
    chat = await asyncio.to_thread(body.as_chat, exchange.service.settings.max_video_frames)
    return await list_tokens(exchange, chat, lambda text, tokens: {"tokenize_response": tokens, "templated_text": text})

"""What each route takes and returns. FastAPI cannot tell, since the routes read their own bodies."""

from dataclasses import dataclass
from typing import Any

from deployments.api.body import Json
from deployments.api.openai.chat.replies import ChatCompletion, ChatCompletionChunk, Health, ModelList
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.completions.replies import Completion
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.tgi.replies import ChatTokenizeResponse, GenerateResponse, Info, SimpleToken, StreamResponse
from deployments.api.tgi.request import CompatGenerateRequest, GenerateRequest, TokenizeRequest


@dataclass(frozen=True)
class Operation:
    path: str
    summary: str
    body: Any = None  # a type. A route with one is a POST, and others are a GET.
    reply: Any = None  # the type of its JSON; str for plain text
    event: Any = None  # the type of each event in its stream
    example: Json | None = None
    needs_key: bool = True


# A red square of 28 by 28 pixels. It is inline, so that the example also works on a server with no network.
_PICTURE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAABwAAAAcAQMAAABIw03XAAAAA1BMVEX/AAAZ4gk3"
    "AAAADElEQVR42mNgGDwAAACMAAG8DKgnAAAAAElFTkSuQmCC"
)
_CONTENT = [{"type": "image_url", "image_url": {"url": _PICTURE}}, {"type": "text", "text": "What colour is this?"}]
_CHAT = {"messages": [{"role": "user", "content": _CONTENT}], "max_tokens": 16}
_GENERATE = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 16}}

OPERATIONS = {
    "OpenAI": [
        Operation(
            "/v1/chat/completions",
            "Answer a conversation of text, images and video.",
            ChatRequest,
            ChatCompletion,
            ChatCompletionChunk,
            _CHAT,
        ),
        Operation(
            "/v1/completions",
            "Continue one text or several.",
            CompletionRequest,
            Completion,
            Completion,
            {"prompt": "The capital of France is", "max_tokens": 16},
        ),
        Operation("/v1/models", "The one model. A 503 until it can answer.", reply=ModelList),
    ],
    "TGI": [
        Operation("/generate", "Continue a text.", GenerateRequest, GenerateResponse, example=_GENERATE),
        Operation(
            "/generate_stream", "Continue a text, token by token.", GenerateRequest, None, StreamResponse, _GENERATE
        ),
        Operation(
            "/",
            "/generate with its reply in a list, or /generate_stream.",
            CompatGenerateRequest,
            list[GenerateResponse],
            StreamResponse,
            _GENERATE,
        ),
        Operation(
            "/invocations",
            "For SageMaker: /, /v1/chat/completions or /v1/completions, whichever the body suits.",
            CompatGenerateRequest | ChatRequest | CompletionRequest,
            list[GenerateResponse] | ChatCompletion | Completion,
            StreamResponse | ChatCompletionChunk | Completion,
            _CHAT,
        ),
        Operation(
            "/tokenize",
            "A text's tokens, with their offsets in bytes.",
            TokenizeRequest,
            list[SimpleToken],
            example={"inputs": "Hello"},
        ),
        Operation(
            "/chat_tokenize",
            "A conversation as the model reads it, and its tokens.",
            ChatRequest,
            ChatTokenizeResponse,
            example=_CHAT,
        ),
        Operation("/info", "The model and the server's limits.", reply=Info),
    ],
    "Operating": [
        Operation("/health", "Whether the model can answer.", reply=Health, needs_key=False),
        Operation("/ping", "/health under SageMaker's name.", reply=Health, needs_key=False),
        Operation("/metrics", "Metrics for Prometheus.", reply=str, needs_key=False),
    ],
}

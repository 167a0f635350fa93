"""The JSON that `POST /v1/chat/completions` returns. The tests hold the route's plain dicts to these types."""

from typing import Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.boxes import Boxes
from deployments.api.http.repetition import Repairs
from deployments.api.http.shapes import MediaSizes
from deployments.api.openai.envelope import CompletionUsage
from deployments.api.openai.prompt_logprobs import PromptLogprobs

_FinishReason = Literal["stop", "length", "tool_calls", "repetition"]
_described = with_config(ConfigDict(use_attribute_docstrings=True))


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class WrittenToolCall(TypedDict):
    """In a stream, only a call's first piece has its id, type and name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


@_described
class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    """The answer. It is null if the model only calls tools."""
    reasoning: NotRequired[str]
    """What a thinking model wrote before its answer."""
    reasoning_content: NotRequired[str]
    """The same text as `reasoning`, under the name that other clients read."""
    tool_calls: NotRequired[list[WrittenToolCall]]


class ChatChoice(Repairs):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: _FinishReason
    stop_reason: str | int | None
    boxes: NotRequired[Boxes]
    token_ids: NotRequired[list[int]]


class _Head(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    media: NotRequired[MediaSizes]
    prompt_token_ids: NotRequired[list[int]]


class ChatCompletion(_Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage
    prompt_logprobs: NotRequired[PromptLogprobs]


@_described
class Delta(TypedDict):
    role: NotRequired[Literal["assistant"]]
    """Only a choice's first chunk has it."""
    content: str
    """The next piece of the answer, which may be empty."""
    reasoning: NotRequired[str]
    """The next piece of what a thinking model writes before its answer."""
    reasoning_content: NotRequired[str]
    """The same text as `reasoning`, under the name that other clients read."""
    tool_calls: NotRequired[list[WrittenToolCall]]


class ChunkChoice(TypedDict):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: _FinishReason | None
    stop_reason: NotRequired[str | int | None]
    boxes: NotRequired[Boxes]
    token_ids: NotRequired[list[int]]


class ChatCompletionChunk(_Head):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: NotRequired[CompletionUsage | None]

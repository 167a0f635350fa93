"""The JSON that `POST /v1/responses` returns. The tests hold the route's plain dicts to these types."""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.boxes import Boxes
from deployments.api.http.repetition import Repairs
from deployments.api.http.shapes import MediaSizes
from deployments.api.openai.chat.replies import TokenLogprob
from deployments.api.openai.errors import Problem

_described = with_config(ConfigDict(use_attribute_docstrings=True))


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class _Item(TypedDict):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(_Item):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]


class OutputFunctionCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


OutputItem = OutputReasoning | OutputMessage | OutputFunctionCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: Literal[0]


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(TypedDict):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


@_described
class ResponseObject(Repairs):
    """The members from `instructions` on repeat the request's."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    """Only completed promises that the text and the calls have a valid form."""
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    finish_reason: NotRequired[Literal["repetition"]]
    """It is there if a loop ended the answer, for which `incomplete_details` has no reason of its own."""
    output: list[OutputItem]
    """The reasoning, the message and the calls. Append them to `input` to go on with the conversation."""
    usage: ResponseUsage | None
    media: NotRequired[MediaSizes]
    boxes: NotRequired[Boxes]
    store: Literal[False]
    background: Literal[False]
    previous_response_id: None
    instructions: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, Any]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    truncation: Literal["disabled"]
    metadata: dict[str, str]


@_described
class ResponseEvent(TypedDict):
    """Its type says which of the other members it has."""

    type: Literal[
        "response.created",
        "response.in_progress",
        "response.output_item.added",
        "response.content_part.added",
        "response.reasoning_text.delta",
        "response.reasoning_text.done",
        "response.output_text.delta",
        "response.output_text.done",
        "response.function_call_arguments.delta",
        "response.function_call_arguments.done",
        "response.content_part.done",
        "response.output_item.done",
        "response.completed",
        "response.incomplete",
        "error",
        "response.failed",
    ]
    sequence_number: int
    """The events are numbered from 0."""
    response: NotRequired[ResponseObject]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputText | ReasoningText]
    delta: NotRequired[str]
    """The next piece of the reasoning, the text or a call's arguments."""
    text: NotRequired[str]
    arguments: NotRequired[str]
    logprobs: NotRequired[list[dict[str, Any]]]
    code: NotRequired[str]
    message: NotRequired[str]
    param: NotRequired[str | None]
    error: NotRequired[Problem]

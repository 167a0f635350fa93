"""The JSON that `POST /v1/completions` returns."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.repetition import Repairs
from deployments.api.http.shapes import MediaSizes
from deployments.api.openai.envelope import CompletionUsage
from deployments.api.openai.prompt_logprobs import PromptLogprobs


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Repairs):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "repetition"] | None
    stop_reason: NotRequired[str | int | None]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class TextCompletion(TypedDict):
    """A whole answer, or a chunk of a stream."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[CompletionChoice]
    usage: NotRequired[CompletionUsage]
    media: NotRequired[MediaSizes]

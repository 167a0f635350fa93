"""The JSON that `POST /v1/completions` returns."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.openai.usage import Usage
from deployments.api.tgi.replies import MediaSizes


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class Completion(TypedDict):
    """A whole answer, or a chunk of a stream."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[CompletionChoice]
    usage: NotRequired[Usage]
    media: NotRequired[MediaSizes]

"""The JSON that TGI's routes return."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.shapes import MediaSizes

TgiFinishReason = Literal["length", "eos_token", "stop_sequence"]


class Token(TypedDict):
    id: int
    text: str
    logprob: float | None
    special: bool


class Ending(TypedDict):
    finish_reason: TgiFinishReason
    generated_tokens: int
    seed: int | None


class SequenceDetails(Ending):
    prefill: list[Token]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[BestOfSequence]]


class GenerateResponse(TypedDict):
    generated_text: str
    details: NotRequired[Details]
    media: NotRequired[MediaSizes]


class StreamDetails(Ending):
    input_length: int


class StreamResponse(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None
    media: NotRequired[MediaSizes]


class SimpleToken(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class ChatTokenizeResponse(TypedDict):
    tokenize_response: list[SimpleToken]
    templated_text: str


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: None
    docker_label: None


class TgiError(TypedDict):
    error: str
    error_type: str

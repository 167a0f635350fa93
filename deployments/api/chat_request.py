"""The body of `POST /v1/chat/completions`."""

import json
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from engine.errors import RequestError
from engine.inputs.options import Options

LOW_DETAIL_PIXELS = 512 * 512  # as OpenAI defines it

_PIXEL_LIMITS: dict[str, list[Any]] = {"min_pixels": [], "max_pixels": [], "resized_height": [], "resized_width": []}


class _Object(BaseModel):
    """Null means unset. Unknown fields are ignored, except those that are known to change an answer."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # each with its values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _clean(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        for name in cls.unsupported.keys() & data.keys():
            if data[name] not in (harmless := cls.unsupported[name]):
                only = f", except as {' or '.join(map(json.dumps, harmless))}" if harmless else ""
                raise PydanticCustomError("unsupported", "Not supported{only}", {"only": only, "field": name})
        return data


class TextPart(_Object):
    type: Literal["text"]
    text: str


class ImageUrl(_Object):
    unsupported = _PIXEL_LIMITS
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @property
    def max_pixels(self) -> int | None:
        return LOW_DETAIL_PIXELS if self.detail == "low" else None

    @field_validator("url")
    @classmethod
    def _stripped(cls, url: str) -> str:
        return url.strip()


class ImagePart(_Object):
    unsupported = _PIXEL_LIMITS
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class ChatMessage(_Object):
    unsupported = {"tool_calls": [[]], "function_call": []}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = Field(fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


class StreamOptions(_Object):
    include_usage: bool = False


class ChatRequest(_Object):
    unsupported = {
        "n": [1],
        "best_of": [1],
        "tools": [[]],
        "functions": [[]],
        "tool_choice": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "min_p": [0],
        "typical_p": [1],
        "min_tokens": [0],
        "stop_token_ids": [[]],
        "bad_words": [[]],
        "mm_processor_kwargs": [{}],
        "chat_template_kwargs": [{}],
        **{name: [True] for name in ("skip_special_tokens", "add_generation_prompt")},
        **{name: [False] for name in ("continue_final_message", "echo", "include_stop_str_in_output")},
        **{name: [] for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar")},
        **{name: [] for name in ("structured_outputs", "chat_template", "truncate_prompt_tokens", "adapter_id")},
        "max_new_tokens": [],
    }
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: list[str] | None = Field(None, fail_fast=True)
    ignore_eos: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def options(self) -> Options:
        given = {field.name: getattr(self, field.name) for field in fields(Options)}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        return Options(**given)


def parse_chat_request(body: bytes) -> ChatRequest:
    try:
        data = json.loads(body)  # from bytes, so that a byte-order mark and UTF-16 are understood
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    try:
        return ChatRequest.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = _path((*first["loc"], first["ctx"]["field"]) if first["type"] == "unsupported" else first["loc"])
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise RequestError(f"{where or 'The request'}: {problem.removeprefix('Value error, '):.300}.", where) from None


def _path(location: tuple[int | str, ...]) -> str | None:
    """As a client would write it. After a content part's index, pydantic puts the part's type."""
    steps = [step for i, step in enumerate(location) if not (i == 4 and location[2] == "content")]
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in steps)[1:] or None

"""The body of `POST /v1/chat/completions`."""

from dataclasses import fields
from typing import Any, Literal

from pydantic import Field, field_validator

from deployments.api.content import Part, Placed, Prompt, Turn
from deployments.api.wire import ApiObject
from engine.inputs.options import Options


class ChatMessage(ApiObject):
    unsupported = {"tool_calls": [[]], "function_call": []}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


class StreamOptions(ApiObject):
    include_usage: bool = False


class ChatRequest(ApiObject):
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
        given = {field.name: getattr(self, field.name, None) for field in fields(Options)}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        return Options(**given)

    def prompt(self) -> Prompt:
        return Prompt(
            [
                Turn(
                    "system" if message.role == "developer" else message.role,
                    [
                        p.text if p.type == "text" else Placed(p, f"messages[{i}].content[{j}]")
                        for j, p in enumerate(message.content)
                    ],
                )
                for i, message in enumerate(self.messages)
            ]
        )

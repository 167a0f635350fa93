"""The body of `POST /v1/chat/completions`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from deployments.api.http.body import ApiObject
from deployments.api.http.boxes import BoxFields
from deployments.api.http.shapes import check_template_variables
from deployments.api.openai.fields.content import ContentPart, MediaLoading
from deployments.api.openai.fields.formats import FormatFields
from deployments.api.openai.fields.generation import FOREIGN_FIELDS, GenerationFields
from deployments.api.openai.fields.media import as_parts, media_by_place, media_sources
from deployments.api.openai.fields.tools import ToolCallParam, ToolFields
from engine.errors import RequestError
from engine.media.source import MediaSource
from engine.prompt.chat import EFFORTS, Chat, Message, PromptEnd
from engine.prompt.options import Options
from engine.prompt.thinking import with_thinking_if_budgeted
from engine.types import ToolCall


def _text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(ApiObject):
    unsupported = {"function_call": [], "audio": []}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """Who speaks. developer is read as system."""
    content: Annotated[
        list[ContentPart],
        Field(fail_fast=True),
        BeforeValidator(_text_as_parts, json_schema_input_type=str | list[ContentPart]),
    ]
    """Text, or a list of parts. An assistant's or a tool's message may have none."""
    tool_calls: list[ToolCallParam] = Field([], fail_fast=True)
    """The calls that the assistant made."""
    tool_call_id: str | int | None = None
    """The call whose result this is."""
    reasoning_content: str | None = None
    """What the assistant thought before this message. It may also be called `reasoning`."""
    refusal: str = ""
    """The words with which the assistant refused. They are read as text."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("content") is None and data.get("role") in ("assistant", "tool"):
            data = data | {"content": []}
        # Only text counts, since other services put an object under this name. An empty one yields to the other.
        texts = [text for name in ("reasoning_content", "reasoning") if isinstance(text := data.get(name), str)]
        if len(set(texts) - {""}) > 1:
            raise ValueError("reasoning and reasoning_content are two names of one field, but they differ")
        return data | {"reasoning_content": max(texts, default=None)}

    def as_message(self, where: str, sources: dict[str, MediaSource]) -> Message:
        parts = as_parts(self.content, where, sources)
        if self.refusal and self.refusal not in parts:
            parts += ["\n", self.refusal] if any(parts) else [self.refusal]
        calls = [ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls]
        return Message(self.role, parts, self.reasoning_content, calls, self.tool_call_id, where)


def _asks_for_thinking(value: Any) -> bool | None:
    """From the fields of Ollama, OpenRouter, Anthropic and DeepSeek."""
    match value:
        case bool(asked) | {"enabled": bool(asked)}:
            return asked
        case str(level) | {"type": str(level)} | {"effort": str(level)}:
            return level not in ("none", "disabled", "off", "false")
        case {"max_tokens": int(budget)}:
            return budget != 0
    return None


def _amount_of_thinking(value: Any) -> dict[str, Any]:
    """An effort or a budget in those same fields, under our names."""
    match value:
        case str(level) | {"effort": str(level)} if level in EFFORTS:
            return {"reasoning_effort": level}
        case {"max_tokens": int(budget)} | {"budget_tokens": int(budget)} if budget > 0:
            return {"thinking_token_budget": budget}
    return {}


class TemplateSwitches(ApiObject):
    """Variables for the chat template. Any other that the checkpoint's template reads may be given too."""

    model_config = ConfigDict(extra="allow")
    enable_thinking: bool | None = None
    """Whether a thinking model reasons before it answers."""
    preserve_thinking: bool | None = None
    """Whether the reasoning of earlier turns stays in the prompt, where the template has this switch."""
    add_vision_id: bool | None = None
    """Whether images and videos are numbered in the prompt, as in `Picture 1: `."""


def _only_variables(switches: TemplateSwitches) -> TemplateSwitches:
    check_template_variables(switches.model_extra or ())
    return switches


TemplateVariables = Annotated[TemplateSwitches, AfterValidator(_only_variables)]


class ChatRequest(ToolFields, FormatFields, GenerationFields, BoxFields, TemplateSwitches):
    model_config = ConfigDict(extra="ignore")
    unsupported = FOREIGN_FIELDS | {
        "modalities": [["text"]],
        "function_call": ["none", "auto"],
        "verbosity": ["medium"],
        "best_of": [1],
        "echo": [False],
        **{name: [[]] for name in ("functions", "documents")},
        **{name: [] for name in ("chat_template", "audio", "web_search_options")},
    }
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    """The conversation so far."""
    continue_final_message: bool | None = None
    """Whether the answer continues the last message. Default: if that message is the assistant's."""
    add_generation_prompt: bool | None = None
    """Whether the prompt ends by opening a new turn of the assistant's."""
    max_completion_tokens: int | None = Field(None, ge=1)
    """OpenAI's newer name for `max_tokens`, which it overrules."""
    logprobs: bool | None = None
    """Whether the reply gives each token's log-probability."""
    top_logprobs: int | None = None
    """How many of the likeliest tokens it also lists at each step, up to 20."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """none makes a thinking model skip its reasoning. The others turn it on, and say how long it may be."""
    include_reasoning: bool = True
    """false leaves a thinking model's reasoning out of the reply."""
    media_io_kwargs: MediaLoading = MediaLoading()
    """Which frames are taken from each video, as vLLM spells it."""
    chat_template_kwargs: TemplateVariables = TemplateSwitches()
    """Variables for the chat template. They overrule those at the top level."""

    @model_validator(mode="before")
    @classmethod
    def _other_names_for_thinking(cls, data: Any) -> Any:
        for name in ("think", "thinking", "reasoning") if isinstance(data, dict) else ():
            if (asked := _asks_for_thinking(data.get(name))) is not None:
                meant = {"enable_thinking": asked} | _amount_of_thinking(data[name])
                return data | {ours: value for ours, value in meant.items() if data.get(ours) is None}
        return data

    def options(self) -> Options:
        return self.sampling_options(max_tokens=self.max_completion_tokens or self.max_tokens)

    def as_chat(self, max_video_frames: int) -> Chat:
        media = media_by_place({f"messages[{i}]": message.content for i, message in enumerate(self.messages)})
        sources = media_sources(media, self.mm_processor_kwargs, max_video_frames, self.media_io_kwargs)
        given = [*((name, getattr(self, name)) for name in TemplateSwitches.model_fields), *self.chat_template_kwargs]
        variables = {name: value for name, value in given if value is not None}
        thinking = variables.pop("enable_thinking", None)
        if self.reasoning_effort == "none" and thinking:
            raise RequestError("reasoning_effort is none, but enable_thinking is true.", "reasoning_effort")
        chat = Chat(
            [message.as_message(f"messages[{i}]", sources) for i, message in enumerate(self.messages)],
            [tool.as_tool() for tool in self.tools],
            self.chosen_tools(),
            self.tool_prompt,
            self.answer_format(),
            thinking=False if self.reasoning_effort == "none" else thinking,
            truncate=self.truncate_prompt_tokens,
            template_variables=variables,
            reasoning_effort=None if self.reasoning_effort == "none" else self.reasoning_effort,
        )
        chat = replace(chat, form=self._form(chat.has_fixed_form))
        return with_thinking_if_budgeted(chat, self.thinking_token_budget)  # also for the routes that only tokenize

    def _form(self, fixed: bool) -> PromptEnd:
        if self.continue_final_message:
            if self.add_generation_prompt:
                name = "continue_final_message"
                raise RequestError(f"{name} and add_generation_prompt cannot both be true.", name)
            return "continued"
        if self.add_generation_prompt is not None:
            return "generation" if self.add_generation_prompt else "closed"
        last = self.messages[-1]
        unfinished = last.role == "assistant" and not last.tool_calls and self.continue_final_message is None
        return "continued" if unfinished and not fixed else "generation"  # as TGI does

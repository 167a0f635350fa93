"""The body of `POST /v1/chat/completions`."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from deployments.api.body import ApiObject
from deployments.api.openai.fields.content import Part, Placed, Prompt, RefusalPart, TextPart, Turn
from deployments.api.openai.fields.formats import FormatFields
from deployments.api.openai.fields.generation import FOREIGN_FIELDS, GenerationFields
from deployments.api.openai.fields.tools import ToolCall, ToolFields
from engine.errors import RequestError
from engine.prompt.builder import Form
from engine.prompt.options import Options
from engine.prompt.template import RESERVED_VARIABLES
from engine.prompt.tools import results_as_user_turns, with_calls, with_tools


def _text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(ApiObject):
    unsupported = {"function_call": [], "audio": []}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """Who speaks. developer is read as system."""
    content: Annotated[
        list[Part], Field(fail_fast=True), BeforeValidator(_text_as_parts, json_schema_input_type=str | list[Part])
    ]
    """Text, or a list of parts. An assistant's or a tool's message may have none."""
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    """The calls that the assistant made."""
    tool_call_id: str | int | None = None
    """The call whose result this is."""
    reasoning_content: str = ""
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
        texts = [
            text for name in ("reasoning_content", "reasoning") if isinstance(text := data.get(name), str) and text
        ]
        if len(set(texts)) > 1:
            raise ValueError("reasoning and reasoning_content are two names of one field, but they differ")
        return data | {"reasoning_content": texts[0] if texts else ""}

    def turn(self, where: str) -> Turn:
        parts = [
            part.text if isinstance(part, TextPart | RefusalPart) else Placed(part, f"{where}.content[{i}]")
            for i, part in enumerate(self.content)
        ]
        if self.refusal and self.refusal not in parts:
            parts += ["\n", self.refusal] if any(parts) else [self.refusal]
        turn = Turn("system" if self.role == "developer" else self.role, parts, self.reasoning_content, where)
        if not self.tool_calls:
            return turn
        if self.role != "assistant":
            raise RequestError(f"{where} has tool_calls, but is not the assistant's.", f"{where}.tool_calls")
        return turn._replace(parts=with_calls(parts, self.tool_calls))


def _in_call_order(messages: list[ChatMessage]) -> list[tuple[int, ChatMessage]]:
    """Each with its index. Tools finish in any order, and the model pairs results with calls by their order alone."""
    ordered: list[tuple[int, ChatMessage]] = []
    for are_results, group in groupby(enumerate(messages), key=lambda item: item[1].role == "tool"):
        run = list(group)
        if are_results and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1][1].tool_calls)}
            run.sort(key=lambda item: places.get(item[1].tool_call_id, len(places)))
        ordered += run
    return ordered


def _asks_for_thinking(value: Any) -> bool | None:
    match value:
        case bool(asked) | {"enabled": bool(asked)}:  # Ollama's, and OpenRouter's
            return asked
        case {"type": "enabled" | "disabled" as kind}:  # Anthropic's and DeepSeek's
            return kind == "enabled"
        case {"effort": "none"}:
            return False
    return None


class TemplateSwitches(ApiObject):
    """Variables for the chat template. Any other that the checkpoint's template reads may be given too."""

    model_config = ConfigDict(extra="allow")
    enable_thinking: bool | None = None
    """Whether a thinking model reasons before it answers."""
    preserve_thinking: bool | None = None
    """Whether the reasoning of earlier turns stays in the prompt, where the template has this switch."""
    add_vision_id: bool | None = None
    """Whether images and videos are numbered in the prompt, as in `Picture 1: `."""


class ChatRequest(ToolFields, FormatFields, GenerationFields, TemplateSwitches):
    model_config = ConfigDict(extra="ignore")
    unsupported = FOREIGN_FIELDS | {
        "modalities": [["text"]],
        "function_call": ["none", "auto"],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "best_of": [1],
        "echo": [False],
        **{name: [[]] for name in ("functions", "documents")},
        "media_io_kwargs": [{}],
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
    reasoning_effort: Literal["none"] | None = None
    """none makes a thinking model skip its reasoning."""
    include_reasoning: bool = True
    """false leaves a thinking model's reasoning out of the reply."""
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    """Variables for the chat template. They overrule those at the top level."""

    @model_validator(mode="before")
    @classmethod
    def _other_names_for_thinking(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("enable_thinking") is None:
            for name in ("think", "thinking", "reasoning"):
                if (asked := _asks_for_thinking(data.get(name))) is not None:
                    return data | {"enable_thinking": asked}
        return data

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, switches: TemplateSwitches) -> TemplateSwitches:
        if taken := RESERVED_VARIABLES.intersection(switches.model_extra or ()):
            raise ValueError(f"{min(taken)} is not a variable that a request may set")
        return switches

    def options(self, grammar: str | None = None) -> Options:
        return self._options(grammar=grammar, max_tokens=self.max_completion_tokens or self.max_tokens)

    def prompt(self, default_system: str) -> Prompt:
        turns = results_as_user_turns([message.turn(f"messages[{i}]") for i, message in _in_call_order(self.messages)])
        if self.offer():
            turns = with_tools(turns, self.tools, self.tool_prompt, default_system)
        return Prompt(turns, self._form(), self.mm_processor_kwargs, self.truncate_prompt_tokens, self._variables())

    def has_fixed_form(self) -> bool:
        """Whether a grammar governs the answer from its first token."""
        offer = self.offer()
        return bool(self.constraint() or (offer and offer.required))

    def _variables(self) -> dict[str, Any]:
        given = [*((name, getattr(self, name)) for name in TemplateSwitches.model_fields), *self.chat_template_kwargs]
        return {name: value for name, value in given if value is not None}

    def _thinks(self) -> bool:
        """Whether a thinking model may reason. Before an answer of a fixed form it does so only when asked."""
        asked = self._variables().get("enable_thinking")
        if self.reasoning_effort == "none":
            if asked:
                raise RequestError("reasoning_effort is none, but enable_thinking is true.", "reasoning_effort")
            return False
        return not self.has_fixed_form() if asked is None else asked

    def _form(self) -> Form:
        field = "continue_final_message"
        opened: Form = "generation" if self._thinks() else "direct"
        if self.continue_final_message:
            if self.add_generation_prompt:
                raise RequestError(f"{field} and add_generation_prompt cannot both be true.", field)
            if self.has_fixed_form():
                raise RequestError(f"{field} cannot go with a format or a required call, which start anew.", field)
            return "continued"
        if self.add_generation_prompt is not None:
            return opened if self.add_generation_prompt else "closed"
        last = self.messages[-1]
        unfinished = last.role == "assistant" and not last.tool_calls and self.continue_final_message is None
        return "continued" if unfinished and not self.has_fixed_form() else opened  # as TGI does

"""The body of `POST /v1/chat/completions`."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.content import Part, Placed, Prompt, Turn
from deployments.api.formats import FormatFields
from deployments.api.openai_fields import FOREIGN_FIELDS, GenerationFields
from deployments.api.tools.fields import ToolCall, ToolFields
from deployments.api.tools.prompt import results_as_user_turns, with_calls, with_tools
from deployments.api.wire import ApiObject
from engine.errors import RequestError
from engine.inputs.options import Options
from engine.inputs.prompt import Form


def _text_as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(ApiObject):
    unsupported = {"function_call": [], "audio": []}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part], Field(fail_fast=True), BeforeValidator(_text_as_parts, json_schema_input_type=str | list[Part])
    ]
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | int | None = None

    @model_validator(mode="before")
    @classmethod
    def _calls_need_no_content(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("tool_calls") and data.get("content") is None:
            return data | {"content": []}
        return data

    def turn(self, where: str) -> Turn:
        parts = [p.text if p.type == "text" else Placed(p, f"{where}.content[{i}]") for i, p in enumerate(self.content)]
        if not self.tool_calls:
            return Turn("system" if self.role == "developer" else self.role, parts)
        if self.role != "assistant":
            raise RequestError(f"{where} has tool_calls, but is not the assistant's.", f"{where}.tool_calls")
        return Turn(self.role, with_calls(parts, self.tool_calls))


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


class ChatRequest(ToolFields, FormatFields, GenerationFields):
    unsupported = FOREIGN_FIELDS | {
        "modalities": [["text"]],
        "function_call": ["none", "auto"],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "best_of": [1],
        "echo": [False],
        **{name: [[]] for name in ("functions", "documents")},
        "chat_template_kwargs": [{}, {"enable_thinking": False}],
        "media_io_kwargs": [{}],
        **{name: [] for name in ("chat_template", "audio", "web_search_options")},
    }
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def options(self, grammar: str | None = None) -> Options:
        return self._options(grammar=grammar, max_tokens=self.max_completion_tokens or self.max_tokens)

    def prompt(self, default_system: str) -> Prompt:
        turns = results_as_user_turns([message.turn(f"messages[{i}]") for i, message in _in_call_order(self.messages)])
        if self.offer():
            turns = with_tools(turns, self.tools, self.tool_prompt, default_system)
        return Prompt(turns, self._form(), self.mm_processor_kwargs, self.truncate_prompt_tokens)

    def has_fixed_form(self) -> bool:
        """Whether a grammar governs the answer from its first token."""
        offer = self.offer()
        return bool(self.constraint() or (offer and offer.required))

    def _form(self) -> Form:
        field = "continue_final_message"
        unwanted = self.reasoning_effort == "none" or "enable_thinking" in self.chat_template_kwargs
        opened: Form = "direct" if unwanted or self.has_fixed_form() else "generation"  # a grammar leaves it no room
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

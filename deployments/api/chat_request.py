"""The body of `POST /v1/chat/completions`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.content import Part, Placed, Prompt, Turn
from deployments.api.formats import FormatFields
from deployments.api.openai_fields import GenerationFields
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


class ChatRequest(ToolFields, FormatFields, GenerationFields):
    unsupported = {
        "modalities": [["text"]],
        "function_call": ["none", "auto"],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        **{name: [1] for name in ("best_of", "typical_p", "length_penalty")},
        **{name: [0] for name in ("min_p", "min_tokens")},
        **{name: [[]] for name in ("functions", "stop_token_ids", "bad_words", "documents", "logits_processors")},
        **{name: [{}] for name in ("chat_template_kwargs", "media_io_kwargs")},
        **{name: [False] for name in ("echo", "include_stop_str_in_output", "use_beam_search")},
        **{name: [] for name in ("grammar", "guided_grammar", "guided_whitespace_pattern", "structural_tag")},
        **{name: [] for name in ("chat_template", "adapter_id", "allowed_token_ids", "prompt_logprobs")},
        **{name: [] for name in ("max_new_tokens", "audio", "web_search_options")},
    }
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def options(self, grammar: str | None = None) -> Options:
        return self._options(grammar=grammar, max_tokens=self.max_completion_tokens or self.max_tokens)

    def prompt(self) -> Prompt:
        turns = results_as_user_turns([message.turn(f"messages[{i}]") for i, message in enumerate(self.messages)])
        if self.offer():
            turns = with_tools(turns, self.tools, self.tool_prompt)
        return Prompt(turns, self._form(), self.mm_processor_kwargs, self.truncate_prompt_tokens)

    def has_fixed_form(self) -> bool:
        """Whether a grammar governs the answer from its first token."""
        offer = self.offer()
        return bool(self.constraint() or (offer and offer.required))

    def _form(self) -> Form:
        field = "continue_final_message"
        if self.continue_final_message:
            if self.add_generation_prompt:
                raise RequestError(f"{field} and add_generation_prompt cannot both be true.", field)
            if self.has_fixed_form():
                raise RequestError(f"{field} cannot go with a format or a required call, which start anew.", field)
            return "continued"
        if self.add_generation_prompt is not None:
            return "generation" if self.add_generation_prompt else "closed"
        last = self.messages[-1]
        unfinished = last.role == "assistant" and not last.tool_calls and self.continue_final_message is None
        return "continued" if unfinished and not self.has_fixed_form() else "generation"  # as TGI does

"""The body of `POST /v1/responses`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.http.body import ApiObject, Json, refusal
from deployments.api.http.boxes import BoxFields
from deployments.api.openai.chat.request import ChatRequest, TemplateSwitches, TemplateVariables
from deployments.api.openai.fields.content import MediaLoading
from deployments.api.openai.fields.formats import FormatFields
from deployments.api.openai.fields.generation import GenerationFields
from deployments.api.openai.fields.media import media_sources
from deployments.api.openai.responses.items import STATELESS, InputItem, MessageItem, as_messages, media_parts
from deployments.api.openai.responses.tools import ResponseToolChoice, ToolChoiceField, ToolField
from engine.errors import RequestError
from engine.prompt.chat import Chat, Format, Message
from engine.prompt.options import Options

_NEED_STATE = {
    "previous_response_id": "Send the earlier input and output items in input",
    "conversation": "Send the earlier input and output items in input",
    "prompt": "Send the prompt as instructions and input",
    "background": "Wait for the response, or stream it",
}
_OWN_NAMES = {  # for those of a chat completion's fields that this format spells otherwise
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "include",
    **{name: f"chat_template_kwargs.{name}" for name in TemplateSwitches.model_fields},
}


class TextFormat(ApiObject):
    type: Literal["text", "json_object", "json_schema"]
    """json_object is any JSON object, and json_schema follows `schema`."""
    name: str = "response"
    """The schema's name, which the reply repeats."""
    schema_: Json | None = Field(default=None, alias="schema")
    """A JSON schema. It is always enforced, whatever `strict` says."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise refusal("schema", "Field required")
        return self

    def as_format(self) -> Format | None:
        if self.type == "json_schema":
            return Format("json_schema", self.schema_, "text.format.schema")
        return Format("json_object", None, "text.format") if self.type == "json_object" else None

    def as_sent(self) -> Json:
        return {"type": self.type} | ({"name": self.name, "schema": self.schema_} if self.type == "json_schema" else {})


class TextOptions(ApiObject):
    unsupported = {"verbosity": ["medium"]}
    format: TextFormat = TextFormat(type="text")
    """The form that the answer must have."""


class ReasoningOptions(ApiObject):
    unsupported = {"mode": ["standard"], "experimental": [{}]}
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """none makes a thinking model skip its reasoning. The others turn it on, and say how long it may be."""
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    """Whose reasoning stays in the prompt, where the chat template has the switch `preserve_thinking`."""


class PromptCacheOptions(ApiObject):
    """The prefix cache needs no options."""

    unsupported = {"prewarm": [False]}


def _text_as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseRequest(FormatFields, GenerationFields, BoxFields):
    tagged_lists = ("input", "content", "output")
    unsupported = ChatRequest.unsupported | {
        "truncation": ["disabled"],
        **{name: [False] for name in ("enable_response_messages", "return_token_ids")},
        **{name: [] for name in ("moderation", "prompt_logprobs")},
        **{name: [[]] for name in ("context_management", "previous_input_messages")},
    }
    input: Annotated[
        list[InputItem],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_text_as_items, json_schema_input_type=str | list[InputItem]),
    ]
    """A message of the user's as text, or the whole conversation as items. The server remembers no earlier request."""
    instructions: str | None = None
    """A system message that goes before the input."""
    tools: list[ToolField] = Field([], fail_fast=True)
    """Functions that the answer may call."""
    tool_choice: ToolChoiceField = ResponseToolChoice(type="auto")
    """auto, required, none, or an object that names tools."""
    parallel_tool_calls: bool = True
    """false allows one call at most."""
    text: TextOptions = TextOptions()
    """Options for the answer's text."""
    reasoning: ReasoningOptions = ReasoningOptions()
    """Options for a thinking model. No summary is written, since the reply has the whole reasoning."""
    include_reasoning: bool = True
    """false leaves a thinking model's reasoning out of the reply."""
    media_io_kwargs: MediaLoading = MediaLoading()
    """Which frames are taken from each video, as vLLM spells it."""
    chat_template_kwargs: TemplateVariables = TemplateSwitches()
    """Variables for the chat template."""
    max_output_tokens: int | None = Field(None, ge=1, le=2**31)
    """The most tokens of reasoning and answer together. It overrules `max_tokens`."""
    n: Literal[1] = 1
    """A response has one answer."""
    include: list[str] = Field([], fail_fast=True)
    """`message.output_text.logprobs` adds each token's log-probability. The other values add nothing here."""
    top_logprobs: int | None = None
    """How many of the likeliest tokens are also listed at each step, up to 20."""
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        {}, max_length=16
    )
    """Labels, which the reply repeats."""
    store: bool = False
    """It is accepted, but nothing is stored, and the reply says false."""
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    """They are not needed."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_with_advice(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, advice in _NEED_STATE.items():
            if data.get(name):
                raise refusal(name, f"{STATELESS}. {advice}")
        for name, field in ChatRequest.model_fields.items():
            if name not in cls.model_fields and data.get(name) not in (None, field.default):
                advice = f". Use {_OWN_NAMES[name]}" if name in _OWN_NAMES else ""
                raise refusal(name, f"Only /v1/chat/completions takes this field{advice}")
        return data

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def options(self) -> Options:
        return self.sampling_options(max_tokens=self.max_output_tokens or self.max_tokens, logprobs=self.wants_logprobs)

    def as_chat(self, max_video_frames: int) -> Chat:
        sources = media_sources(
            media_parts(self.input), self.mm_processor_kwargs, max_video_frames, self.media_io_kwargs
        )
        system = [Message("system", [self.instructions], where="instructions")] if self.instructions else []
        variables = {name: value for name, value in self.chat_template_kwargs if value is not None}
        if self.reasoning.context != "auto":
            variables.setdefault("preserve_thinking", self.reasoning.context == "all_turns")
        thinking, effort = variables.pop("enable_thinking", None), self.reasoning.effort
        if effort == "none" and thinking:
            raise RequestError("reasoning.effort is none, but enable_thinking is true.", "reasoning.effort")
        chat = Chat(
            [*system, *as_messages(self.input, sources)],
            [tool.as_tool() for tool in self.tools],
            self.tool_choice.chosen(self.parallel_tool_calls),
            format=self._format(),
            thinking=False if effort == "none" else thinking,
            truncate=self.truncate_prompt_tokens,
            template_variables=variables,
            reasoning_effort=None if effort == "none" else effort,
        )
        last = self.input[-1]
        unfinished = isinstance(last, MessageItem) and last.role == "assistant" and last.status != "completed"
        return replace(chat, form="continued") if unfinished and not chat.has_fixed_form else chat  # as vLLM does

    def _format(self) -> Format | None:
        own, other = self.text.format.as_format(), self.answer_format()
        if own and other:
            raise RequestError(f"Give only one of text.format and {other.where}.", other.where)
        return own or other

    def echo(self) -> Json:
        """The fields that a response repeats."""
        return {
            "instructions": self.instructions,
            "tools": [dict(tool) for tool in self.tools],
            "tool_choice": self.tool_choice.as_sent(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.as_sent()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "max_output_tokens": self.max_output_tokens or self.max_tokens,
            "top_logprobs": self.top_logprobs or 0,
            "metadata": self.metadata,
            "truncation": "disabled",
            "store": False,
            "background": False,
            "previous_response_id": None,
        }

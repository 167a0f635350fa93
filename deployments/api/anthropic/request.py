"""The bodies of `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from deployments.api.anthropic.blocks import TextBlockParam, text_or_list
from deployments.api.anthropic.conversation import MessageParam, chat_messages
from deployments.api.anthropic.tools import CustomTool, ToolUseChoice
from deployments.api.http.body import ApiObject, Json
from deployments.api.http.boxes import BoxFields
from deployments.api.http.repetition import RepetitionFields
from deployments.api.http.shapes import check_template_variables
from engine.errors import RequestError
from engine.prompt.chat import Chat, Format
from engine.prompt.options import Options

_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # Claude Code always sends this


class ThinkingConfig(ApiObject):
    type: Literal["enabled", "adaptive", "disabled"]
    """Whether a thinking model reasons within a budget, for as long as it likes, or not at all."""
    budget_tokens: int | None = Field(None, ge=0)
    """The most tokens of reasoning, after which the answer follows. The type enabled needs it."""
    display: Literal["summarized", "omitted"] = "summarized"
    """summarized gives the whole reasoning. omitted gives only a signature, from which a later request restores it."""

    @model_validator(mode="after")
    def _has_budget(self) -> Self:
        if self.type == "enabled" and self.budget_tokens is None:
            raise ValueError("budget_tokens is required when the type is enabled")
        return self


class JsonOutputFormat(ApiObject):
    type: Literal["json_schema"]
    """The kind of format."""
    schema_: Json = Field(alias="schema")
    """The JSON schema that the answer follows."""


class OutputConfig(ApiObject):
    unsupported = {"task_budget": []}
    format: JsonOutputFormat | None = None
    """The form that the answer must have."""
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    """How long a thinking model reasons. It turns thinking on, unless `thinking` is disabled."""


class CountTokensRequest(ApiObject):
    """All that the prompt is made from."""

    unsupported = {
        "mcp_servers": [[]],
        "vllm_xargs": [{}],
        "watermarking": [False],
        "context_management": [{}, {"edits": []}, _KEEP_ALL_THINKING],
        **{name: [] for name in ("container", "compaction", "thread", "resumption", "mm_payload")},
    }
    model: str | None = None
    """A name of the model, or of an adapter. If the server takes no adapters, any name means the model."""
    system: Annotated[list[TextBlockParam], Field(fail_fast=True), text_or_list(TextBlockParam)] = []
    """Instructions for the model, as text or as a list of text blocks."""
    messages: list[MessageParam] = Field(min_length=1, fail_fast=True)
    """The conversation so far. If it ends with the assistant's text, the answer continues that text."""
    tools: list[CustomTool] = Field([], fail_fast=True)
    """Tools that the answer may call."""
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    """Which tools the answer may or must call."""
    thinking: ThinkingConfig | None = None
    """Whether a thinking model reasons first. Default: as its template says, but not before a fixed form."""
    output_config: OutputConfig = OutputConfig()
    """The answer's form, and the effort that goes into it."""
    output_format: JsonOutputFormat | None = None
    """The older name of `output_config.format`, which overrules it."""
    chat_template_kwargs: Json = {}
    """Variables for the chat template, as on vLLM. `thinking` overrules `enable_thinking`."""

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: Json) -> Json:
        check_template_variables(variables)
        if not isinstance(variables.get("enable_thinking"), bool | None):
            raise ValueError("enable_thinking should be true or false")
        return variables

    def as_chat(self) -> Chat:
        variables = {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        thinking = variables.pop("enable_thinking", None)
        chat = Chat(
            chat_messages(self.system, self.messages),
            [tool.as_tool() for tool in self.tools],
            self.tool_choice.as_choice(),
            format=self._format(),
            thinking=self.thinking.type != "disabled" if self.thinking else thinking,
            template_variables=variables,
            reasoning_effort=self.output_config.effort,
        )
        return self._with_prefill(chat)

    def _format(self) -> Format | None:
        for where, given in (
            ("output_config.format", self.output_config.format),
            ("output_format", self.output_format),
        ):
            if given:
                return Format("json_schema", given.schema_, f"{where}.schema")
        return None

    def _with_prefill(self, chat: Chat) -> Chat:
        last = chat.messages[-1]
        if last.role != "assistant" or last.tool_calls:
            return chat
        if not any(last.parts) and not last.reasoning:
            return replace(chat, messages=chat.messages[:-1])
        problem = f"{last.where} begins the assistant's answer, so the request cannot"
        if chat.has_fixed_form:
            raise RequestError(f"{problem} have an output format or a tool_choice that requires a call.", last.where)
        if self.thinking and self.thinking.type == "enabled":
            raise RequestError(f"{problem} enable thinking, which would come before it.", last.where)
        return replace(chat, form="continued")


class MessagesRequest(CountTokensRequest, RepetitionFields, BoxFields):
    max_tokens: int = Field(ge=0)
    """The longest answer, with its reasoning. 0 only puts the prompt in the prefix cache."""
    stream: bool = False
    """Whether the answer comes piece by piece, as server-sent events."""
    stop_sequences: list[str] = Field([], fail_fast=True)
    """Strings that end the answer, and are left out of it."""
    temperature: float | None = None
    """From 0, which always takes the likeliest token, to 100. Default: the checkpoint's."""
    top_p: float | None = None
    """Sample among the likeliest tokens whose probabilities add up to this."""
    top_k: int | None = None
    """Sample among so many of the likeliest tokens. 0 and -1 turn it off."""
    seed: int | None = None
    """The same seed gives the same sampling noise. Default: a random one."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prompts and images."""
    cache_control: Any = None
    """It has no effect, here or on a block, because every prompt goes into the prefix cache."""
    metadata: Any = None
    """It has no effect."""

    def options(self, adapter: str | None) -> Options:
        thinking = self.thinking
        return Options(
            max_tokens=self.max_tokens or 1,  # the engine computes a prompt only on the way to a token
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=self.stop_sequences,
            adapter_id=adapter,
            cache_salt=self.cache_salt,
            thinking_token_budget=thinking.budget_tokens if thinking and thinking.type != "disabled" else None,
            **self.repetition_options(),
        )

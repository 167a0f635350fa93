"""`Chat`: what a caller asks of the model, in terms that belong to no wire format."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from engine.errors import RequestError
from engine.media.base import Media
from engine.media.source import MediaSource
from engine.types import ToolCall

# A builder takes only text and `Media`. The ingress fetches each `MediaSource`, and `engine.local` opens the bytes of a
# picture or a document, or a list of the bytes of a video's frames.
Part = str | Media | MediaSource | bytes | list[bytes]

# How the prompt ends. "generation" opens a new turn of the assistant's, "closed" opens none, and "continued" leaves the
# last message open. "raw" uses no chat template, so that the prompt is only the parts.
PromptEnd = Literal["generation", "closed", "continued", "raw"]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_TOOL_NAME = re.compile(r'[^"\\\x00-\x1f]{1,128}')  # it needs no escapes in JSON


class Message(NamedTuple):
    role: str  # system, developer (which is read as system), user, assistant or tool
    parts: Sequence[Part]
    reasoning: str | None = None  # what the assistant thought before this message
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | int | None = None  # the call whose result a tool's message is
    where: str = "messages"  # its place in the request, by which errors name it


class Tool(NamedTuple):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether a schema that cannot be enforced in full is refused
    definition: dict[str, Any] | None = None  # as the caller wrote it, for a template that lists the tools itself


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # the tools that may be called, if not all of them
    parallel: bool = True  # whether an answer may hold more than one call


class Format(NamedTuple):
    """The form that an answer must have."""

    kind: Literal["json_schema", "json_object", "regex", "choice", "grammar"]
    # For those kinds in order: a schema or its JSON text, nothing, a pattern, a list of strings, and Lark or GBNF text.
    value: Any = None
    where: str = "format"  # its place in the request, by which errors name it


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    tool_prompt: str = ""  # text that goes before the list of tools
    format: Format | None = None  # with tools, it holds for an answer that calls none
    thinking: bool | None = None  # None lets a thinking model reason, unless the answer has a fixed form
    form: PromptEnd = "generation"
    truncate: int | None = None  # keep only the prompt's last so many tokens
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None  # one of EFFORTS. See `engine.prompt.thinking`.
    # With this, `truncate` drops tokens from the end instead, but keeps this text, with which the prompt ends.
    kept_ending: str | None = None
    input_length: int = 0  # characters just before that ending, of which such a truncation must leave some
    add_special_tokens: bool = False  # whether the tokenizer adds its own tokens, as an embedding model's may
    token_ids: Sequence[int] | None = None  # a prompt that is already tokenized, in place of the messages' parts

    def __post_init__(self) -> None:
        if not self.messages:
            raise RequestError("There must be at least one message.", "messages")
        if not isinstance(self.tool_choice, ToolChoice) or self.tool_choice.mode not in ("none", "auto", "required"):
            raise RequestError("tool_choice must be a ToolChoice whose mode is none, auto or required.", "tool_choice")
        if self.format and self.format.kind not in ("json_schema", "json_object", "regex", "choice", "grammar"):
            kinds = "json_schema, json_object, regex, choice or grammar"
            raise RequestError(f"A format's kind must be {kinds}.", self.format.where)
        if self.reasoning_effort not in (None, *EFFORTS):
            raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}.", "reasoning_effort")
        if self.has_fixed_form and self.form == "continued":
            name = "continue_final_message"
            raise RequestError(f"{name} cannot go with a format or a required call, which start anew.", name)

    @cached_property
    def callable_tools(self) -> dict[int, Tool]:
        """The tools that the answer may call, by their index in `tools`."""
        indices = {tool.name: index for index, tool in enumerate(self.tools)}
        for name, index in indices.items():
            if not _TOOL_NAME.fullmatch(name):
                where = f"tools[{index}].function.name"
                raise RequestError(f"{where} must fit the pattern {_TOOL_NAME.pattern}.", where)
        if len(indices) < len(self.tools):
            raise RequestError("Two tools have the same name.", "tools")
        mode, names, _ = self.tool_choice
        names = list(indices) if names is None else names
        if unknown := [name for name in names if name not in indices]:
            raise RequestError(f"tool_choice names {unknown[0]!r}, which is not among the tools.", "tool_choice")
        if mode == "required" and not names:
            raise RequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
        return {} if mode == "none" else {indices[name]: self.tools[indices[name]] for name in names}

    @property
    def has_fixed_form(self) -> bool:
        """Whether the answer may not be free text."""
        return (bool(self.callable_tools) and self.tool_choice.mode == "required") or self.format is not None

    @property
    def needs_grammar(self) -> bool:
        return bool(self.callable_tools or self.format)

    @property
    def parts(self) -> list[Part]:
        return [part for message in self.messages for part in message.parts]

    def with_media(self, open_part: Callable[[Any, str], Media | Sequence[Media]]) -> "Chat":
        """A copy that holds only text and `Media`.

        `open_part` is given each other part, and its place. For a document, it returns the pages.
        """

        def opened(message: Message) -> Message:
            parts: list[Part] = []
            for index, part in enumerate(message.parts):
                new = part if isinstance(part, str | Media) else open_part(part, f"{message.where}.content[{index}]")
                parts += [new] if isinstance(new, str | Media) else new
            return message._replace(parts=parts)

        return replace(self, messages=list(map(opened, self.messages)))

"""Tools and the choice among them. They are a chat completion's, without the object `function` around each."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.http.body import ApiObject, Json, refusal
from deployments.api.openai.fields.tools import FunctionParam
from engine.prompt.chat import Tool, ToolChoice

_MODES = ("none", "auto", "required")
_ONLY_FUNCTIONS = "Only function tools are supported. This server is stateless, and has no built-in tools"


def _function_only(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
        raise refusal("type", _ONLY_FUNCTIONS)
    return tool


class FunctionTool(FunctionParam):
    unsupported = {"defer_loading": [False], "async": [False], "allowed_callers": [["direct"]], "output_schema": []}
    type: Literal["function"] = "function"
    """The kind of tool."""

    def as_tool(self) -> Tool:
        """A template that lists the tools gets them as from a chat completion, which is the form it was trained on."""
        function = {name: getattr(self, name) for name in FunctionParam.model_fields if name in self.model_fields_set}
        return Tool(**function, definition={"type": "function", "function": function})


class NamedTool(ApiObject):
    type: Literal["function"] = "function"
    """The kind of tool."""
    name: str
    """The name of one of the request's tools."""


class ResponseToolChoice(ApiObject):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    """The kind of choice."""
    name: str | None = None
    """For the type function: the one tool that must be called."""
    mode: Literal["auto", "required"] = "auto"
    """For allowed_tools: whether the answer may call one of them, or must."""
    tools: list[Annotated[NamedTool, BeforeValidator(_function_only)]] | None = Field(default=None, fail_fast=True)
    """For allowed_tools: those of the request's tools that may be called."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        needed = {"function": "name", "allowed_tools": "tools"}.get(self.type)
        if needed and getattr(self, needed) is None:
            raise refusal(needed, "Field required")
        return self

    def chosen(self, parallel: bool) -> ToolChoice:
        if self.type == "function":
            return ToolChoice("required", [self.name or ""], parallel=False)
        if self.type == "allowed_tools":
            return ToolChoice(self.mode, [tool.name for tool in self.tools or ()], parallel)
        return ToolChoice(self.type, None, parallel)

    def as_sent(self) -> str | Json:
        if self.type in _MODES:
            return self.type
        return self.model_dump(include={"type", "name"} if self.type == "function" else {"type", "mode", "tools"})


def _as_object(choice: Any) -> Any:
    if isinstance(choice, str):
        if choice not in _MODES:
            raise ValueError("Input should be none, auto, required or an object")
        return {"type": choice}
    if isinstance(choice, dict) and choice.get("type") not in (None, *_MODES, "function", "allowed_tools"):
        raise refusal("type", _ONLY_FUNCTIONS)
    return choice


ToolField = Annotated[FunctionTool, BeforeValidator(_function_only)]
ToolChoiceField = Annotated[
    ResponseToolChoice,
    BeforeValidator(_as_object, json_schema_input_type=Literal["none", "auto", "required"] | ResponseToolChoice),
]

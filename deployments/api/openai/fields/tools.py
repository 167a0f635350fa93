"""Tools, the choice among them, and past calls, as a request gives them."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Field

from deployments.api.body import ApiObject, Json
from engine.errors import RequestError

Mode = Literal["none", "auto", "required"]


def _as_schema(value: Any) -> Any:
    """`true` is the schema that allows anything, and PHP writes an empty object as a list."""
    return {"additionalProperties": True} if value is True else {} if value == [] else value


class Function(ApiObject):
    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=128)
    """The name by which the model calls it. It may hold nothing that needs an escape in JSON."""
    description: str | None = None
    """What it does, for the model to read."""
    parameters: Annotated[Json | None, BeforeValidator(_as_schema)] = Field(
        None, validation_alias=AliasChoices("parameters", "arguments")
    )
    """The JSON schema of its arguments."""
    strict: bool = False
    """Whether a schema that cannot be enforced in full is refused. Otherwise as much as possible is enforced."""


class Tool(ApiObject):
    type: Literal["function"] = "function"
    """The kind of tool."""
    function: Function
    """Its name and its arguments."""


class CalledFunction(ApiObject):
    name: str
    """The tool's name."""
    arguments: Any = ""
    """JSON text, or the object itself."""


class ToolCall(ApiObject):
    id: str | int | None = None
    """What the tool's result gives as its `tool_call_id`."""
    type: Literal["function"] = "function"
    """The kind of tool."""
    function: CalledFunction
    """What was called."""


class AllowedTools(ApiObject):
    mode: Mode = "auto"
    """Whether the answer may call one of these, or must."""
    tools: list[Tool] = Field(fail_fast=True)
    """Those of the request's tools that may be called."""


class ToolChoice(ApiObject):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    """The kind of choice."""
    function: Function | None = None
    """The one tool that must be called."""
    allowed_tools: AllowedTools | None = None
    """The tools among which the model chooses."""


def _as_object(choice: Any) -> Any:
    if not isinstance(choice, str):
        return choice
    return {"type": choice} if choice in ("none", "auto", "required") else {"function": {"name": choice}}


class Offer(NamedTuple):
    """What the answer may call."""

    functions: dict[int, Function]  # by their index in `tools`
    required: bool
    parallel: bool


class ToolFields(ApiObject):
    tools: list[Tool] = Field([], fail_fast=True)
    """Functions that the answer may call."""
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_object, json_schema_input_type=str | ToolChoice)] = (
        ToolChoice(type="auto")
    )
    """auto, required, none, a tool's name, or an object that names tools."""
    parallel_tool_calls: bool = True
    """false allows one call at most."""
    tool_prompt: str = ""
    """Text that goes before the list of tools in the prompt."""

    def offer(self) -> Offer | None:
        indices = {tool.function.name: index for index, tool in enumerate(self.tools)}
        if len(indices) < len(self.tools):
            raise RequestError("Two tools have the same name.", "tools")
        mode, names = self._chosen()
        if unknown := [name for name in names if name not in indices]:
            raise RequestError(f"tool_choice names {unknown[0]!r}, which is not among the tools.", "tool_choice")
        if mode == "required" and not names:
            raise RequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
        if mode == "none" or not names:
            return None
        functions = {indices[name]: self.tools[indices[name]].function for name in names}
        return Offer(functions, mode == "required", self.parallel_tool_calls and self.tool_choice.type != "function")

    def _chosen(self) -> tuple[Mode, list[str]]:
        choice = self.tool_choice
        if choice.type != "function" and choice.type != "allowed_tools":
            return choice.type, [tool.function.name for tool in self.tools]
        if choice.type == "function" and choice.function:
            return "required", [choice.function.name]
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            return allowed.mode, [tool.function.name for tool in allowed.tools]
        raise RequestError(f"tool_choice.{choice.type}: Field required.", f"tool_choice.{choice.type}")

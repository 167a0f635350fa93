"""Tools, the choice among them, and past calls, as a request gives them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from deployments.api.http.body import ApiObject, Json
from engine.errors import RequestError
from engine.prompt.chat import Tool, ToolChoice

Mode = Literal["none", "auto", "required"]


def _as_schema(value: Any) -> Any:
    """`true` is the schema that allows anything, and PHP writes an empty object as a list."""
    return {"additionalProperties": True} if value is True else {} if value == [] else value


class FunctionParam(ApiObject):
    name: str
    """The name by which the model calls it. It may hold nothing that needs an escape in JSON."""
    description: str | None = None
    """What it does, for the model to read."""
    parameters: Annotated[Json | None, BeforeValidator(_as_schema)] = Field(
        None, validation_alias=AliasChoices("parameters", "arguments")
    )
    """The JSON schema of its arguments."""
    strict: bool = False
    """Whether a schema that cannot be enforced in full is refused. Otherwise as much as possible is enforced."""


class ToolParam(ApiObject):
    type: Literal["function"] = "function"
    """The kind of tool."""
    function: FunctionParam
    """Its name and its arguments."""
    _definition: dict[str, Any] | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_written(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A template that lists the tools shows them as they were sent, unless that was not in OpenAI's form."""
        tool = validate(data)
        if isinstance(data, dict) and data.get("type") and isinstance(function := data["function"], dict):
            tool._definition = data if function.get("parameters") == tool.function.parameters else None
        return tool

    def as_tool(self) -> Tool:
        return Tool(**dict(self.function), definition=self._definition)


class CalledFunctionParam(ApiObject):
    name: str
    """The tool's name."""
    arguments: Any = ""
    """JSON text, or the object itself."""


class ToolCallParam(ApiObject):
    id: str | int | None = None
    """What the tool's result gives as its `tool_call_id`."""
    type: Literal["function"] = "function"
    """The kind of tool."""
    function: CalledFunctionParam
    """What was called."""


class AllowedTools(ApiObject):
    mode: Mode = "auto"
    """Whether the answer may call one of these, or must."""
    tools: list[ToolParam] = Field(fail_fast=True)
    """Those of the request's tools that may be called."""


class ToolChoiceParam(ApiObject):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    """The kind of choice."""
    function: FunctionParam | None = None
    """The one tool that must be called."""
    allowed_tools: AllowedTools | None = None
    """The tools among which the model chooses."""


def _as_object(choice: Any) -> Any:
    if not isinstance(choice, str):
        return choice
    return {"type": choice} if choice in ("none", "auto", "required") else {"function": {"name": choice}}


class ToolFields(ApiObject):
    tools: list[ToolParam] = Field([], fail_fast=True)
    """Functions that the answer may call."""
    tool_choice: Annotated[
        ToolChoiceParam, BeforeValidator(_as_object, json_schema_input_type=str | ToolChoiceParam)
    ] = ToolChoiceParam(type="auto")
    """auto, required, none, a tool's name, or an object that names tools."""
    parallel_tool_calls: bool = True
    """false allows one call at most."""
    tool_prompt: str = ""
    """Text that goes before the list of tools in the prompt."""

    def chosen_tools(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if choice.type != "function" and choice.type != "allowed_tools":
            return ToolChoice(choice.type, None, parallel)
        if choice.type == "function" and choice.function:
            return ToolChoice("required", [choice.function.name], parallel=False)
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools], parallel)
        raise RequestError(f"tool_choice.{choice.type}: Field required.", f"tool_choice.{choice.type}")

"""Tools, the choice among them, and past calls, as a request gives them."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Field

from deployments.api.wire import ApiObject, Json
from engine.errors import RequestError

Mode = Literal["none", "auto", "required"]


class Function(ApiObject):
    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=128)  # needs no escapes in JSON
    description: str | None = None
    parameters: Json | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))


class Tool(ApiObject):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(ApiObject):
    name: str
    arguments: Any = ""  # JSON text, or from TGI's clients the object itself


class ToolCall(ApiObject):
    id: str | int | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class AllowedTools(ApiObject):
    mode: Mode = "auto"
    tools: list[Tool] = Field(fail_fast=True)


class ToolChoice(ApiObject):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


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
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_object, json_schema_input_type=str | ToolChoice)] = (
        ToolChoice(type="auto")
    )
    parallel_tool_calls: bool = True
    tool_prompt: str = ""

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

"""Tools and the choice among them, as a request gives them."""

from typing import Any, Literal, Self

from pydantic import model_validator

from deployments.api.http.body import ApiObject, Json
from engine.prompt.chat import Tool, ToolChoice


class CustomTool(ApiObject):
    unsupported = {"defer_loading": [False], "input_examples": [[]], "allowed_callers": [["direct"]]}
    type: Literal["custom"] = "custom"
    """The kind of tool. Server tools, and the others whose schema only Anthropic has, are refused."""
    name: str
    """The name by which the model calls it. It may hold nothing that needs an escape in JSON."""
    description: str | None = None
    """What it does, for the model to read."""
    input_schema: Json
    """The JSON schema of its input."""
    strict: bool = False
    """Whether a schema that cannot be enforced in full is refused. Otherwise as much as possible is enforced."""

    @model_validator(mode="before")
    @classmethod
    def _only_custom(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(kind := data.get("type"), str) and kind != "custom":
            raise ValueError(
                f"The type {kind!r:.60} is not supported, because this server has no built-in tools. "
                "Describe the tool with a name and an input_schema, and run it in the client"
            )
        return data

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ToolUseChoice(ApiObject):
    type: Literal["auto", "any", "tool", "none"]
    """Whether the answer may call tools, must call some, must call the one that is named, or may call none."""
    name: str | None = None
    """The tool that must be called, if the type is tool."""
    disable_parallel_tool_use: bool = False
    """true allows one call at most."""

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("name is required when the type is tool")
        return self

    def as_choice(self) -> ToolChoice:
        if self.type == "tool":  # whoever names a tool reads one call, as with OpenAI's format
            return ToolChoice("required", [self.name or ""], parallel=False)
        return ToolChoice("required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use)

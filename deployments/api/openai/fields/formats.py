"""The fields with which OpenAI's, TGI's and vLLM's clients ask for structured output."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from deployments.api.http.body import ApiObject, Json
from deployments.api.http.shapes import wrapped_schema
from engine.errors import RequestError
from engine.prompt.chat import Format


class ResponseFormat(ApiObject):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    """json_object is any JSON object, json_schema and json follow a schema, and regex follows a pattern."""
    json_schema: Json | None = None
    """OpenAI's form: an object with the schema under `schema`."""
    value: Any = None
    """TGI's form: the schema or the pattern."""
    schema_: Any = Field(None, alias="schema")
    """llama.cpp's form: the schema."""

    def formats(self) -> Iterator[Format]:
        if self.type == "regex":
            yield Format("regex", self.value, "response_format.value")
        elif self.type == "json_schema" and self.value is not None:
            yield wrapped_schema(self.value, "response_format.value")
        elif self.type == "json_schema":
            yield Format("json_schema", (self.json_schema or {}).get("schema"), "response_format.json_schema.schema")
        elif self.type != "text":
            if self.schema_ is not None:
                yield Format("json_schema", self.schema_, "response_format.schema")
            elif self.value is not None or self.type == "json":
                yield Format("json_schema", self.value, "response_format.value")
            else:
                yield Format("json_object", None, "response_format")


class StructuredOutputs(ApiObject):
    unsupported = {
        **{name: [] for name in ("structural_tag", "whitespace_pattern")},
        **{name: [False] for name in ("disable_any_whitespace", "disable_additional_properties")},
    }
    json_: Any = Field(None, alias="json")
    """A JSON schema, or its text."""
    regex: Any = None
    """A pattern that the whole answer matches."""
    choice: Any = None
    """A list of strings, of which the answer is one."""
    grammar: Any = None
    """A grammar in Lark or GBNF that the whole answer follows."""
    json_object: bool = False
    """Whether the answer is any JSON object."""

    def formats(self) -> Iterator[Format]:
        yield from _given("structured_outputs.", self.json_, self.regex, self.choice, self.grammar)
        if self.json_object:
            yield Format("json_object", None, "structured_outputs.json_object")


class FormatFields(ApiObject):
    response_format: ResponseFormat | None = None
    """The form that the answer must have."""
    structured_outputs: StructuredOutputs | None = None
    """The same, as vLLM spells it."""
    guided_json: Any = None
    """The older name of `structured_outputs.json`."""
    guided_regex: Any = None
    """The older name of `structured_outputs.regex`."""
    guided_choice: Any = None
    """The older name of `structured_outputs.choice`."""
    guided_grammar: Any = None
    """The older name of `structured_outputs.grammar`."""

    def answer_format(self) -> Format | None:
        given = [c for field in (self.response_format, self.structured_outputs) if field for c in field.formats()]
        given += _given("guided_", self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        if len(given) > 1:  # a schema beside JSON mode only says more
            given = [c for c in given if c.kind != "json_object" or all(o.kind != "json_schema" for o in given)]
        if len(given) > 1:
            raise RequestError(f"Give only one of {given[0].where} and {given[1].where}.", given[1].where)
        return given[0] if given else None


def _given(prefix: str, schema: Any, regex: Any, choice: Any, grammar: Any) -> list[Format]:
    fields = (
        Format("json_schema", schema, f"{prefix}json"),
        Format("regex", regex, f"{prefix}regex"),
        Format("choice", choice, f"{prefix}choice"),
        Format("grammar", grammar, f"{prefix}grammar"),
    )
    return [field for field in fields if field.value is not None]

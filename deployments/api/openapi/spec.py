"""The OpenAPI 3.1 document."""

import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from deployments.api.body import Json
from deployments.api.openai.chat.replies import OpenAiError
from deployments.api.openapi.operations import OPERATIONS, Operation
from deployments.api.tgi.errors import STATUSES
from deployments.api.tgi.info import VERSION
from deployments.api.tgi.replies import StreamResponse, TgiError
from deployments.api.tgi.routes import DIALECTS

_ABOUT = (
    "Null means unset, everywhere. Unknown fields are ignored, except those that are known to change an answer. "
    "A stream is a series of server-sent events, each with one JSON object as its data; on OpenAI's routes the last is "
    "[DONE]. A stream that fails ends with an error's body as an event."
)
_ERRORS_WITH_A_BODY = {
    400: "A bad field, image or video, or a limit was passed.",
    408: "The body came too slowly.",
    413: "The body is larger than --payload-limit.",
    429: "The server is at --max-concurrent-requests.",
    500: "The model failed on this request.",
}


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """Adds the fields that are refused."""
        described = super().model_schema(schema)
        for name, harmless in getattr(schema["cls"], "unsupported", {}).items():
            only = f", except as {' or '.join(map(json.dumps, harmless))}" if harmless else ""
            described["properties"][name] = {"enum": [*harmless, None], "description": f"Not supported{only}."}
        return described


def build_spec(has_key: bool) -> Json:
    operations = [(tag, operation) for tag, group in OPERATIONS.items() for operation in group]
    kinds = [OpenAiError, TgiError, *(kind for _, o in operations for kind in (o.body, o.reply, o.event) if kind)]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "qwen2vl-serve", "version": VERSION, "description": _ABOUT},
        "paths": {
            o.path: {"post" if o.body else "get": {"tags": [tag], **_describe(o, schemas, has_key and o.needs_key)}}
            for tag, o in operations
        },
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, schemas: dict[Any, Json], needs_key: bool) -> Json:
    content = {}
    if operation.reply:
        content["text/plain" if operation.reply is str else "application/json"] = {"schema": schemas[operation.reply]}
    if operation.event:
        data = {"type": "string", "contentMediaType": "application/json", "contentSchema": schemas[operation.event]}
        done = [] if operation.event is StreamResponse else [{"const": "[DONE]"}]
        content["text/event-stream"] = {"schema": {"type": "object", "properties": {"data": {"anyOf": [data, *done]}}}}
    responses = {"200": {"description": "Success.", "content": content}}

    errors = (_ERRORS_WITH_A_BODY if operation.body else {}) | {503: "Not available now."}
    if needs_key:
        errors[401] = "The key is missing or wrong."
    is_tgi = operation.path in DIALECTS
    for status, meaning in errors.items():
        responses[str(STATUSES.get(status, status) if is_tgi else status)] = {
            "description": meaning,
            "content": {"application/json": {"schema": schemas[TgiError if is_tgi else OpenAiError]}},
        }

    described: Json = {"summary": operation.summary, "responses": dict(sorted(responses.items()))}
    if operation.body:
        body = {"schema": schemas[operation.body], "example": operation.example}
        described["requestBody"] = {"required": True, "content": {"application/json": body}}
    if needs_key:
        described["security"] = [{"key": []}]
    return described

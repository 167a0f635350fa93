"""Constraints on the form of an answer, from a request's fields to a grammar."""

import json
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from deployments.api.body import Json
from deployments.settings import Settings
from engine.errors import RequestError
from engine.prompt.grammar import rules as grammar
from engine.prompt.grammar.schema import tightened

if TYPE_CHECKING:
    from deployments.ingress.service import Service


class Constraint(NamedTuple):
    kind: Literal["json_schema", "json_object", "regex", "choice"]
    value: Any  # a schema or its JSON text; nothing; a pattern; a list of strings
    where: str  # its place in the body, by which errors name it


def tgi_schema(value: Any, where: str) -> Constraint:
    """From the `value` of TGI's json_schema, which is a schema or holds one."""
    if isinstance(value, dict) and "schema" in value:
        return Constraint("json_schema", value["schema"], f"{where}.schema")
    return Constraint("json_schema", value, where)


def compile_constraint(constraint: Constraint, service: "Service") -> str:
    """The grammar for `Options.grammar`. This blocks, so call it through `Service.compiling`."""
    return grammar.compile_rules(f"start: {rule_of(constraint, service.settings)}", constraint.where)


def rule_of(constraint: Constraint, settings: Settings) -> str:
    kind, value, where = constraint
    if kind == "json_object":
        return grammar.json_rule({"type": "object"})
    if kind == "json_schema":
        schema = read_schema(value, where, settings)
        if "properties" in schema:  # TGI's users leave the type out, which by the standard allows any value
            schema = {"type": "object"} | schema
        return grammar.json_rule(tightened(schema, where))
    check_size(value, where, settings)
    if kind == "regex":
        if not isinstance(value, str) or (len(value) - len(value.rstrip("\\"))) % 2:
            raise RequestError(f"{where} must be a regular expression.", where)
        return grammar.regex_rule(value)
    if not (isinstance(value, list) and value and all(isinstance(choice, str) for choice in value)):
        raise RequestError(f"{where} must be a list of one or more strings.", where)
    return grammar.choice_rule(value)


def read_schema(value: Any, where: str, settings: Settings) -> Json:
    """A JSON schema within the limits, from itself or from its text."""
    if isinstance(value, str):
        _check_bytes(len(value), where, settings)
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where} is not valid JSON: {error}", where) from None
    if value is True:
        return {}
    if not isinstance(value, dict):
        raise RequestError(f"{where} must be a JSON schema.", where)
    check_size(value, where, settings)
    return value


def check_size(value: Any, where: str, settings: Settings) -> None:
    """Applies the limits on schemas to any JSON, without recursion and without reading far past them."""
    level, depth, items = [value], 0, 0
    while containers := [item for item in level if isinstance(item, dict | list)]:
        if (depth := depth + 1) > (most := settings.max_schema_depth):
            raise RequestError(f"{where} nests deeper than the limit of {most} (--max-schema-depth).", where)
        _check_bytes(items := items + sum(map(len, containers)), where, settings)
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except ValueError:
        raise RequestError(f"{where} holds NaN, an infinity or half of a surrogate pair.", where) from None
    _check_bytes(len(text), where, settings)


def _check_bytes(size: int, where: str, settings: Settings) -> None:
    if size > (most := settings.max_schema_bytes):
        raise RequestError(f"{where} is larger than the limit of {most} bytes (--max-schema-bytes).", where)

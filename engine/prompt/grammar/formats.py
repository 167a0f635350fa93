"""The grammar rule for a `Format`, and the limits on the size of a schema."""

import json
from typing import Any, NamedTuple

from engine.errors import RequestError
from engine.prompt.chat import Format
from engine.prompt.grammar.rules import choice_rule, grammar_rule, json_rule, regex_rule
from engine.prompt.grammar.schema import Schema, tightened


class SchemaLimits(NamedTuple):
    max_bytes: int = 2**16
    max_depth: int = 64


def format_rule(wanted: Format, limits: SchemaLimits) -> str:
    kind, value, where = wanted
    if kind == "json_object":
        return json_rule({"type": "object"})
    if kind == "json_schema":
        schema = _read_schema(value, where, limits)
        if "properties" in schema:  # TGI's users leave the type out, which by the standard allows any value
            schema = {"type": "object"} | schema
        return json_rule(tightened(schema, where))
    check_size(value, where, limits)
    if kind == "grammar":
        if not isinstance(value, str):
            raise RequestError(f"{where} must be the text of a Lark or GBNF grammar.", where)
        return grammar_rule(value, where)
    if kind == "regex":
        if not isinstance(value, str) or (len(value) - len(value.rstrip("\\"))) % 2:
            raise RequestError(f"{where} must be a regular expression.", where)
        return regex_rule(value)
    if not (isinstance(value, list) and value and all(isinstance(choice, str) for choice in value)):
        raise RequestError(f"{where} must be a list of one or more strings.", where)
    return choice_rule(value)


def _read_schema(value: Any, where: str, limits: SchemaLimits) -> Schema:
    """A JSON schema within the limits, from itself or from its text."""
    if isinstance(value, str):
        _check_bytes(len(value), where, limits)
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where} is not valid JSON: {error}", where) from None
    if value is True:
        return {}
    if not isinstance(value, dict):
        raise RequestError(f"{where} must be a JSON schema.", where)
    check_size(value, where, limits)
    return value


def check_size(value: Any, where: str, limits: SchemaLimits) -> None:
    """Applies the limits on schemas to any JSON, without recursion and without reading far past them."""
    level, depth, items = [value], 0, 0
    while containers := [item for item in level if isinstance(item, dict | list)]:
        if (depth := depth + 1) > (most := limits.max_depth):
            raise RequestError(f"{where} nests deeper than the limit of {most} (--max-schema-depth).", where)
        _check_bytes(items := items + sum(map(len, containers)), where, limits)
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except ValueError:
        raise RequestError(f"{where} holds NaN, an infinity or half of a surrogate pair.", where) from None
    _check_bytes(len(text), where, limits)


def _check_bytes(size: int, where: str, limits: SchemaLimits) -> None:
    if size > (most := limits.max_bytes):
        raise RequestError(f"{where} is larger than the limit of {most} bytes (--max-schema-bytes).", where)

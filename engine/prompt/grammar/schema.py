"""A JSON schema, made ready for llguidance."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

from engine.errors import RequestError

Schema = dict[str, Any]

_HOLD_DATA = ("const", "enum", "default", "examples")  # under any other keyword there may be a schema, if only for $ref
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ABOUT_KEYS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "enum", "const"}
_LARGEST_EXACT = 2**53  # llguidance holds numbers as doubles
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_CONDITIONS = {"if", "dependencies", "dependentSchemas"}  # under which an object may have more properties
_BEYOND_AUTOMATA = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # look-around, back-references and word boundaries


def tightened(schema: Schema, where: str) -> Schema:
    """A copy in which an object has only the properties that it lists, unless it says that it may have others.

    What fits the copy fits `schema`. Also refuses what llguidance would accept and then not keep to.
    """
    schema = copy.deepcopy(schema)
    parts = list(parts_of(schema))
    for part in parts:
        for problem in _inexact(part).values():
            raise RequestError(f"{where} cannot be enforced: {problem}.", where)
        if part is not schema and part.get("nullable") is True and isinstance(part.get("type"), str):  # OpenAPI's null
            part["type"] = [part["type"], "null"]
    if not any(map(_combines, parts)):
        for part in parts:
            if _lists_its_keys(part):
                part["additionalProperties"] = False
    return schema


def without_unenforceable(schema: Schema) -> Schema:
    """A copy without what llguidance refuses even when it is lenient."""
    schema = copy.deepcopy(schema)
    for part in list(parts_of(schema)):
        for keyword in _inexact(part):
            del part[keyword]
        if isinstance(pattern := part.get("pattern"), str) and _BEYOND_AUTOMATA.search(pattern):
            del part["pattern"]
        if isinstance(target := part.get("$ref"), str) and not target.startswith("#"):
            del part["$ref"]
        for keyword in [k for k, value in part.items() if isinstance(value, float) and not math.isfinite(value)]:
            del part[keyword]
    return schema


def outline(schema: Any) -> Schema:
    """Only the types, the keys and the listed values, and only where they are well formed."""
    if not isinstance(schema, dict):
        return {}
    kept: Schema = {}
    if (types := _list(schema, "type") or [schema.get("type")]) and all(name in _TYPES for name in types):
        kept["type"] = types
    if (values := _list(schema, "enum")) and all(isinstance(value, str) for value in values):
        return {"enum": values}
    if isinstance(listed := schema.get("properties"), dict):
        kept["properties"] = {name: outline(value) for name, value in listed.items()}
        kept["required"] = [name for name in _list(schema, "required") if isinstance(name, str)]
    if isinstance(schema.get("items"), dict) and "prefixItems" not in schema:
        kept["items"] = outline(schema["items"])
    if not kept and (branches := _list(schema, "anyOf") or _list(schema, "oneOf")):
        return {"anyOf": list(map(outline, branches))}
    if schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "additionalProperties", "patternProperties", *_CONDITIONS}:
        kept["additionalProperties"] = schema.get("additionalProperties") is not False or "patternProperties" in schema
    return kept


def mixes_keys(schema: Schema) -> bool:
    """Whether some object has rules for certain keys, and also allows others."""
    return any(
        part.get("patternProperties") or (part.get("properties") and part.get("additionalProperties") is not False)
        for part in parts_of(schema)
    )


def parts_of(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from parts_of(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAME_SCHEMAS and isinstance(value, dict):
                yield from parts_of(list(value.values()))
            elif keyword not in _HOLD_DATA:
                yield from parts_of(value)


def _combines(part: Schema) -> bool:
    """Whether several schemas may describe one object, so that closing each would change what they mean together."""
    applied = len(_list(part, "allOf")) + ("anyOf" in part) + ("$ref" in part) + bool(_ABOUT_KEYS & part.keys())
    return applied > 1 or bool(part.keys() & {"oneOf", *_CONDITIONS})


def _lists_its_keys(part: Schema) -> bool:
    listed = part.get("properties")
    if not listed or not isinstance(listed, dict) or _ABOUT_KEYS & part.keys() - {"properties", "required"}:
        return False
    return all(isinstance(name, str) and name in listed for name in _list(part, "required"))


def _inexact(part: Schema) -> dict[str, str]:
    """The keywords that llguidance would accept and then not keep to, each with the reason."""
    found = {}
    fewest = part.get("minProperties")
    if isinstance(fewest, int | float) and fewest > len(_list(part, "required")) + 1:
        found["minProperties"] = "keys could repeat, and so fall short of minProperties"
    for keyword, values in (("const", [part.get("const")]), ("enum", _list(part, "enum"))):
        if any(isinstance(value, int) and abs(value) > _LARGEST_EXACT for value in values):
            found[keyword] = "a const or enum holds an integer beyond 2^53"
    return found


def _list(part: Schema, keyword: str) -> list[Any]:
    """A value of the wrong type is left for llguidance to refuse."""
    return value if isinstance(value := part.get(keyword), list) else []

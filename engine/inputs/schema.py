"""A JSON schema, made ready for llguidance."""

import copy
from collections.abc import Iterator
from typing import Any

from engine.errors import RequestError

Schema = dict[str, Any]

_HOLD_DATA = ("const", "enum", "default", "examples")  # under any other keyword there may be a schema, if only for $ref
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ABOUT_KEYS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "enum", "const"}
_LARGEST_EXACT = 2**53  # llguidance holds numbers as doubles


def tightened(schema: Schema, where: str) -> Schema:
    """A copy in which an object has only the properties that it lists, unless it says that it may have others.

    What fits the copy fits `schema`. Also refuses what llguidance would accept and then not keep to.
    """
    schema = copy.deepcopy(schema)
    parts = list(_parts(schema))
    for part in parts:
        _refuse_if_inexact(part, where)
    if not any(map(_combines, parts)):
        for part in parts:
            if _lists_its_keys(part):
                part["additionalProperties"] = False
    return schema


def mixes_keys(schema: Schema) -> bool:
    """Whether some object has rules for certain keys, and also allows others."""
    return any(
        part.get("patternProperties") or (part.get("properties") and part.get("additionalProperties") is not False)
        for part in _parts(schema)
    )


def _parts(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAME_SCHEMAS and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif keyword not in _HOLD_DATA:
                yield from _parts(value)


def _combines(part: Schema) -> bool:
    """Whether several schemas may describe one object, so that closing each would change what they mean together."""
    applied = len(_list(part, "allOf")) + ("anyOf" in part) + ("$ref" in part) + bool(_ABOUT_KEYS & part.keys())
    return applied > 1 or "oneOf" in part


def _lists_its_keys(part: Schema) -> bool:
    listed = part.get("properties")
    if not listed or not isinstance(listed, dict) or _ABOUT_KEYS & part.keys() - {"properties", "required"}:
        return False
    return all(isinstance(name, str) and name in listed for name in _list(part, "required"))


def _refuse_if_inexact(part: Schema, where: str) -> None:
    fewest = part.get("minProperties")
    if isinstance(fewest, int | float) and fewest > len(_list(part, "required")) + 1:
        raise RequestError(f"{where} cannot be enforced: keys could repeat, and so fall short of minProperties.", where)
    if any(isinstance(v, int) and abs(v) > _LARGEST_EXACT for v in (part.get("const"), *_list(part, "enum"))):
        raise RequestError(f"{where} cannot be enforced: a const or enum holds an integer beyond 2^53.", where)


def _list(part: Schema, keyword: str) -> list[Any]:
    """A value of the wrong type is left for llguidance to refuse."""
    return value if isinstance(value := part.get(keyword), list) else []

"""What a JSON schema allows at its top level, once its references and combinations are followed.

The XML notation writes an object's keys and its strings outside JSON, where llguidance cannot apply a schema for us.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from engine.prompt.grammar.schema import Schema
from engine.types import ValueType

ALL_KINDS = ValueType().kinds
_KINDS_OF_TYPE = {"boolean": ("true", "false"), "number": ("integer", "fraction")}
_LEFT_TO_LLGUIDANCE = {"integer", "fraction", "array", "object"}  # which it checks against `oneOf` itself
# References can multiply a schema's size, so the work is limited to a multiple of that size.
_STEPS, _STEPS_PER_VALUE = 1024, 32


class Unenforceable(Exception):
    """Its text says why."""


class Branch(NamedTuple):
    """One way to fit a schema."""

    kinds: frozenset[str] = ALL_KINDS
    texts: frozenset[str] | None = None  # the only strings, if the schema lists them
    parts: tuple[Schema, ...] = ()  # the schemas whose own keywords all apply


class SchemaReader:
    """With `exact`, it refuses what it would otherwise skip as malformed or as beyond it."""

    def __init__(self, root: Schema, exact: bool = False) -> None:
        self.root, self.exact = root, exact
        self._steps_left = _STEPS + _STEPS_PER_VALUE * count_values(root)

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise Unenforceable("it is too complex")

    def skip(self, reason: str) -> None:
        if self.exact:
            raise Unenforceable(reason)

    def branches(self, schema: Any) -> list[Branch]:
        self.spend(1)
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.skip("a schema must be an object or a boolean")
            return [] if schema is False else [Branch()]
        found = [Branch(self._kinds_of_type(schema), None, (schema,))]
        if "const" in schema:
            found = self._both(found, [self._one_of_values([schema["const"]])])
        if (values := self.keyword(schema, "enum", list)) is not None:
            found = self._both(found, [self._one_of_values(values)])
        if "$ref" in schema:
            found = self._both(found, self.branches(self.target(schema["$ref"])))
        for part in self.keyword(schema, "allOf", list) or ():
            found = self._both(found, self.branches(part))
        for keyword in ("anyOf", "oneOf"):
            if options := [self.branches(option) for option in self.keyword(schema, keyword, list) or ()]:
                if keyword == "oneOf" and self.exact and _overlap(options):
                    raise Unenforceable("the branches of a oneOf are not plainly disjoint")
                found = self._both(found, [branch for option in options for branch in option])
        return found

    def keyword(self, schema: Schema, name: str, kind: type) -> Any:
        """The keyword's value, or None."""
        if name in schema and not isinstance(schema[name], kind):
            self.skip(f"{name} has a value of the wrong type")
            return None
        return schema.get(name)

    def target(self, reference: Any) -> Any:
        """The schema that a `$ref` names."""
        found: Any = None
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            found = self.root
            self.spend(len(reference) // 64)
            for step in unquote(reference).split("/")[1:]:
                if isinstance(found, list) and step.isdecimal() and len(step) < 10 and int(step) < len(found):
                    found = found[int(step)]
                else:
                    found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        if found is None:
            self.skip(f"the $ref {reference!r:.100} names no part of the schema")
        return True if found is None else found

    def properties(self, branch: Branch) -> tuple[dict[str, Schema], Schema]:
        """The schema of each key that an object's branch lists or requires, and the schema of any other key."""
        listings = [self.keyword(part, "properties", dict) or {} for part in branch.parts]
        others = [part.get("additionalProperties", True) for part in branch.parts]
        self.spend(sum(map(len, listings)))
        keys = dict.fromkeys([*(key for listed in listings for key in listed), *self.required(branch)])
        self.spend(len(keys) * len(listings))
        pairs = list(zip(listings, others, strict=True))
        return {key: {"allOf": [listed.get(key, other) for listed, other in pairs]} for key in keys}, {"allOf": others}

    def required(self, branch: Branch) -> list[str]:
        lists = [self.keyword(part, "required", list) or [] for part in branch.parts]
        self.spend(sum(map(len, lists)))
        return [key for keys in lists for key in keys if isinstance(key, str)]

    def _kinds_of_type(self, schema: Schema) -> frozenset[str]:
        if "type" not in schema:
            return ALL_KINDS
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        self.spend(len(names))
        kinds = {
            kind for name in names for kind in (_KINDS_OF_TYPE.get(name, [name]) if isinstance(name, str) else "?")
        }
        if not kinds <= ALL_KINDS:
            self.skip(f"{schema['type']!r:.100} is not a type")
            return ALL_KINDS
        return frozenset(kinds | {"null"} if schema.get("nullable") is True else kinds)

    def _one_of_values(self, values: list[Any]) -> Branch:
        self.spend(len(values))
        return Branch(frozenset(map(_kind_of, values)), frozenset(value for value in values if isinstance(value, str)))

    def _both(self, first: list[Branch], second: list[Branch]) -> list[Branch]:
        found = []
        for a in first:
            for b in second:
                self.spend(1 + (len(a.parts) + len(b.parts) + len(a.texts or ()) + len(b.texts or ())) // 8)
                texts = b.texts if a.texts is None else a.texts if b.texts is None else a.texts & b.texts
                if kinds := (a.kinds & b.kinds) - ({"string"} if texts == frozenset() else set()):
                    found.append(Branch(kinds, texts, a.parts + b.parts))
        return found


def kinds_of(branches: Iterable[Branch]) -> frozenset[str]:
    return frozenset(kind for branch in branches for kind in branch.kinds)


def count_values(value: Any) -> int:
    count, level = 0, [value]
    while level:
        count += len(level)
        containers = (item for item in level if isinstance(item, dict | list))
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return count


def _kind_of(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float):
        return "fraction" if value % 1 else "integer"
    return "string" if isinstance(value, str) else "object" if isinstance(value, dict) else "array"


def _overlap(options: list[list[Branch]]) -> bool:
    """Whether one string, boolean or null may fit two of the options."""
    seen_kinds: set[str] = set()
    seen_texts: set[str] = set()
    seen_any_string = False
    for option in options:
        kinds = kinds_of(option) - _LEFT_TO_LLGUIDANCE
        strings = [branch.texts for branch in option if "string" in branch.kinds]
        texts, any_string = {text for listed in strings for text in listed or ()}, None in strings
        shared = kinds & seen_kinds
        if shared - {"string"} or (shared and (any_string or seen_any_string or texts & seen_texts)):
            return True
        seen_kinds |= kinds
        seen_texts |= texts
        seen_any_string |= any_string
    return False

"""The types by which the output parser reads the bare values of a call in the XML notation."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from engine.prompt.chat import Tool
from engine.prompt.grammar.branches import SchemaReader, Unenforceable, kinds_of
from engine.types import ArgumentTypes, ValueType

# Even the loosest grammar must name each key whose JSON is streamed, and that grammar must always compile.
_MOST_STREAMED, _LONGEST_STREAMED_KEY = 256, 64


def argument_types(tools: Iterable[Tool]) -> dict[str, ArgumentTypes]:
    """By each tool's name. Where a schema cannot be read, a value may have any type."""
    types, streamed = {tool.name: _of_schema(tool.parameters or {}) for tool in tools}, 0
    for listed, _ in types.values():
        for key, value in listed.items():
            nested = "string" not in value.kinds and value.kinds & {"array", "object"}
            if nested and streamed < _MOST_STREAMED and len(key) <= _LONGEST_STREAMED_KEY and "\n" not in key:
                listed[key], streamed = value._replace(streams_json=True), streamed + 1
    return types


def _of_schema(schema: dict[str, Any]) -> ArgumentTypes:
    reader = SchemaReader(schema)
    choices: dict[str, list[Any]] = {}  # a key may have another schema in each branch
    others: list[Any] = []
    with suppress(Unenforceable, RecursionError):
        for branch in reader.branches(schema):
            listed, other = reader.properties(branch)
            for key, value in listed.items():
                choices.setdefault(key, []).append(value)
            patterns = [reader.keyword(part, "patternProperties", dict) or {} for part in branch.parts]
            reader.spend(sum(map(len, patterns)))
            others += [other, *(value for each in patterns for value in each.values())]
    return ArgumentTypes({key: _of_value(reader, each) for key, each in choices.items()}, _of_value(reader, others))


def _of_value(reader: SchemaReader, choices: list[Any]) -> ValueType:
    with suppress(Unenforceable, RecursionError):
        branches = [branch for choice in choices for branch in reader.branches(choice)]
        if len(kinds := kinds_of(branches)) == 1:
            return ValueType(kinds)
        if kinds:
            texts = (text for branch in branches if "string" in branch.kinds for text in branch.texts or ())
            return ValueType(kinds, frozenset(texts))
    return ValueType()

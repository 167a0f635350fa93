"""The grammar rule for a tool's arguments: all of a strict schema, and as much as possible of any other."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Protocol

from engine.errors import RequestError
from engine.prompt.chat import Tool
from engine.prompt.grammar.formats import SchemaLimits, check_size
from engine.prompt.grammar.rules import json_rule, try_rules
from engine.prompt.grammar.schema import Schema, outline, tightened, without_unenforceable
from engine.tags import BEFORE_ARGUMENTS, BEFORE_NAME, CALL_ENDS

_ANY_OBJECT = json_rule({"type": "object"}, one_line=True)
_NAME_NO_PARAMETER = ("type", "title", "description", "$schema")  # a tool with only these takes no arguments
_MOST_TRIALS = 5  # each is a process, which tries the next rule of every tool that has none yet


class Notation(Protocol):
    """How a model writes a call. `index` is a tool's place in the chat, and a rule may be followed by its helpers."""

    before_name: str
    after_name: str
    after_arguments: str
    shared_rules: str  # which the rules of every tool may name

    def any_arguments(self, index: int) -> str: ...

    def arguments(self, index: int, schema: Schema, where: str, lenient: bool) -> str: ...


class JsonNotation:
    before_name, after_name, after_arguments, shared_rules = BEFORE_NAME, BEFORE_ARGUMENTS, CALL_ENDS, ""

    def any_arguments(self, index: int) -> str:
        return _ANY_OBJECT

    def arguments(self, index: int, schema: Schema, where: str, lenient: bool) -> str:
        return json_rule(schema, one_line=True, lenient=lenient)


def exact_rule(tool: Tool, index: int, notation: Notation) -> str:
    schema, where = tool.parameters or {}, f"tools[{index}].function.parameters"
    if schema.get("type", "object") != "object":
        raise RequestError(f"{where} must describe an object.", where)
    return notation.arguments(index, _as_object(schema, where), where, lenient=False)


def closest_rules(
    tools: Mapping[int, Tool], notation: Notation, limits: SchemaLimits, outlines: bool
) -> dict[int, str]:
    """For each, the tightest rule that compiles. With `outlines`, none is tighter than an outline. This blocks."""
    loosest = {index: notation.any_arguments(index) for index in tools}
    ladders = {index: _ever_looser(tool, index, notation, limits, outlines) for index, tool in tools.items()}
    rules = {index: next(ladder) for index, ladder in ladders.items()}
    settled: dict[int, str] = {}
    for _ in range(_MOST_TRIALS):
        if not (open_ := [index for index, rule in rules.items() if index not in settled and rule != loosest[index]]):
            break
        problems = try_rules(tuple(f"start: {rules[index]}{notation.shared_rules}" for index in open_))
        for index, problem in zip(open_, problems, strict=False):
            if problem:
                rules[index] = next(ladders[index])
            else:
                settled[index] = rules[index]
    return loosest | settled


def _ever_looser(tool: Tool, index: int, notation: Notation, limits: SchemaLimits, outlines: bool) -> Iterator[str]:
    schema = tool.parameters or {}
    if schema.get("type") == "object" and "properties" not in schema:  # as clients describe a free dict
        schema = {"additionalProperties": True} | schema
    for loosen, lenient in ((dict, False), (without_unenforceable, True), (outline, False))[2 if outlines else 0 :]:
        with suppress(RequestError, RecursionError):
            check_size(loosened := loosen(schema), "tools", limits)
            yield notation.arguments(index, _as_object(loosened, "tools"), "tools", lenient)
    yield notation.any_arguments(index)


def _as_object(schema: Schema, where: str) -> Schema:
    if all(value in ({}, []) for keyword, value in schema.items() if keyword not in _NAME_NO_PARAMETER):
        schema = schema | {"additionalProperties": schema.get("additionalProperties", False)}
    return tightened(schema | {"type": "object"}, where)

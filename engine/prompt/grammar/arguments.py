"""The grammar rule for a tool's arguments: all of a strict schema, and as much as possible of any other."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from engine.errors import RequestError
from engine.prompt.chat import Tool
from engine.prompt.grammar.formats import SchemaLimits, check_size
from engine.prompt.grammar.rules import json_rule, try_rules
from engine.prompt.grammar.schema import Schema, outline, tightened, without_unenforceable

ANY_ARGUMENTS = json_rule({"type": "object"}, one_line=True)

_NAME_NO_PARAMETER = ("type", "title", "description", "$schema")  # a tool with only these takes no arguments
_MOST_TRIALS = 5  # each is a process, which tries the next rule of every tool that has none yet


def exact_rule(tool: Tool, index: int) -> str:
    schema, where = tool.parameters or {}, f"tools[{index}].function.parameters"
    if schema.get("type", "object") != "object":
        raise RequestError(f"{where} must describe an object.", where)
    return _rule(schema, where)


def closest_rules(tools: Mapping[int, Tool], limits: SchemaLimits, outlines: bool) -> dict[int, str]:
    """For each, the tightest rule that compiles. With `outlines`, none is tighter than an outline. This blocks."""
    ladders = {index: _ever_looser(tool, limits, outlines) for index, tool in tools.items()}
    rules = {index: next(ladder) for index, ladder in ladders.items()}
    settled: dict[int, str] = {}
    for _ in range(_MOST_TRIALS):
        if not (open_ := [index for index, rule in rules.items() if index not in settled and rule != ANY_ARGUMENTS]):
            break
        problems = try_rules(tuple(f"start: {rules[index]}" for index in open_))
        for index, problem in zip(open_, problems, strict=False):
            if problem:
                rules[index] = next(ladders[index])
            else:
                settled[index] = rules[index]
    return dict.fromkeys(tools, ANY_ARGUMENTS) | settled


def _ever_looser(tool: Tool, limits: SchemaLimits, outlines: bool) -> Iterator[str]:
    schema = tool.parameters or {}
    if schema.get("type") == "object" and "properties" not in schema:  # as clients describe a free dict
        schema = {"additionalProperties": True} | schema
    for loosen, lenient in ((dict, False), (without_unenforceable, True), (outline, False))[2 if outlines else 0 :]:
        with suppress(RequestError, RecursionError):
            check_size(loosened := loosen(schema), "tools", limits)
            yield _rule(loosened, "tools", lenient)
    yield ANY_ARGUMENTS


def _rule(schema: Schema, where: str, lenient: bool = False) -> str:
    if all(value in ({}, []) for keyword, value in schema.items() if keyword not in _NAME_NO_PARAMETER):
        schema = schema | {"additionalProperties": schema.get("additionalProperties", False)}
    return json_rule(tightened(schema | {"type": "object"}, where), one_line=True, lenient=lenient)

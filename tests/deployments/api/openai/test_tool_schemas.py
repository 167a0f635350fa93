"""A tool that is not strict never refuses a request, and keeps all of its schema that can be enforced."""

import enum
import json
import math
from functools import reduce
from pathlib import Path

import pydantic
import pytest

from engine.prompt.grammar import answer
from engine.prompt.grammar.formats import SchemaLimits
from engine.runtime import constraints
from tests.support.steering import wanting
from tests.support.tgi import http


class Colour(enum.StrEnum):
    RED = "red"


def from_pydantic(kind):
    return pydantic.create_model("Arguments", a=(kind, ...)).model_json_schema()


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


AWKWARD = {  # each with a value of `a` that fits
    "set": (from_pydantic(set[int]), [1, 2]),
    "enum keys": (from_pydantic(dict[Colour, int]), {"red": 1}),
    "path": (from_pydantic(Path), "/a b"),
    "look-ahead": (holding({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}), "1.50"),
    "not": (holding({"not": {"type": "null"}}), 1),
    "condition": (holding({"if": {"type": "string"}, "then": {"minLength": 1}}), "x"),
    "overlapping oneOf": (holding({"oneOf": [{"type": "number"}, {"type": "integer"}]}), 1.5),
    "remote reference": (holding({"$ref": "other.json#/a"}), 1),
    "broken reference": (holding({"$ref": "#/$defs/missing"}), 1),
    "minProperties": (holding({"type": "object", "minProperties": 2}), {"x": 1, "y": 2}),
    "huge constant": (holding({"const": 2**60}), 2**60),
    "infinity": (holding({"type": "number", "maximum": math.inf}), 1),
    "draft 3": (holding({"type": "any", "required": True}), 1),
    "bad pattern": (holding({"type": "string", "pattern": "("}), "("),
    "unsatisfiable": (holding({"type": "integer", "minimum": 2, "maximum": 1}), 1),
    "large": (holding({"type": "integer", "description": "x" * 3000}), 1),
}
ROLL = {
    "function": {"name": "roll", "parameters": {"properties": {"n": {"minimum": 6, "maximum": 6, "type": "integer"}}}}
}


@pytest.fixture
def small_schemas(api, monkeypatch):
    monkeypatch.setattr(api.service.preparer._builder, "_schema_limits", SchemaLimits(max_bytes=2048))


def post(api, tools, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 120} | fields
    return http.post(f"{api.url}/v1/chat/completions", content=json.dumps(body))


def called(api, tools, name, arguments):
    """The arguments that come out when the model wants these."""
    with wanting(api.engine, f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"):
        response = post(api, tools, logit_bias={"92": 50})  # once it is overruled, "}" ends the object soon
    assert response.status_code == 200, response.text
    return json.loads(response.json()["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.usefixtures("small_schemas")
def test_an_awkward_schema_is_enforced_in_part_unless_it_is_strict(api, case):
    schema, value = AWKWARD[case]
    function = {"name": "f", "parameters": schema | {"properties": {"n": {"enum": ["six"]}} | schema["properties"]}}
    tools = [{"function": function}, ROLL]
    assert called(api, tools, "f", {"n": "ten", "a": value}) == {"n": "six", "a": value}
    assert called(api, tools, "roll", {"n": 7}) == {"n": 6}
    refusal = post(api, [{"function": function | {"strict": True}}, ROLL]).json()["error"]
    assert refusal["param"].startswith("tools")
    assert ("--max-schema-bytes" in refusal["message"]) == (case == "large")


def test_only_the_keyword_that_cannot_be_enforced_is_given_up(api):
    schema = holding({"type": "array", "uniqueItems": True, "items": {"type": "integer", "minimum": 6, "maximum": 6}})
    assert called(api, [{"function": {"name": "f", "parameters": schema}}], "f", {"a": [7]}) == {"a": [6]}


@pytest.mark.parametrize(
    "schema", [{"type": "array"}, True, [], reduce(lambda inner, _: holding(inner), range(200), {})], ids=lambda _: ""
)
def test_even_a_schema_that_describes_no_arguments_is_accepted(api, schema):
    assert called(api, [{"function": {"name": "f", "parameters": schema}}], "f", {}) == {}


def test_a_schema_that_proves_too_costly_to_follow_is_given_up_midway(api, monkeypatch):
    mask_after = constraints._Matcher.mask_after

    def failing_in_the_arguments(matcher, token_ids):
        if matcher.fallback and len(matcher.token_ids) > 44:
            raise constraints.RequestError("it takes too long to compute")
        return mask_after(matcher, token_ids)

    monkeypatch.setattr(constraints._Matcher, "mask_after", failing_in_the_arguments)
    assert called(api, [ROLL], "roll", {"n": 7}) == {"n": 7}


@pytest.mark.parametrize("schema", [holding({"type": "string", "nullable": True}), {"type": "object"}], ids=str)
def test_what_a_schema_is_meant_to_allow_is_allowed(api, schema):
    assert called(api, [{"function": {"name": "f", "parameters": schema}}], "f", {"a": None}) == {"a": None}


def test_tools_that_are_too_much_together_keep_their_outlines(api, monkeypatch):
    def refusing_bounds(rules, where, compile_rules=answer.compile_rules):
        if "minimum" in rules:
            raise constraints.RequestError("it is too complex")
        return compile_rules(rules, where)

    monkeypatch.setattr(answer, "compile_rules", refusing_bounds)
    tools = [{"function": {"name": "f", "parameters": holding({"enum": ["six"]})}}, ROLL]
    assert called(api, tools, "f", {"a": "ten"}) == {"a": "six"}

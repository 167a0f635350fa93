"""The grammar and the parser of the XML notation, against what the templates write and what jsonschema accepts."""

import itertools
import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from engine.errors import RequestError
from engine.output.events import Finish, ToolCallArguments, collect
from engine.output.xml_calls import XmlCallParser
from engine.prompt.chat import Chat, Message, Tool, ToolChoice
from engine.prompt.grammar.answer import compile_grammars
from engine.prompt.grammar.formats import SchemaLimits
from engine.prompt.grammar.rules import MARKS
from engine.prompt.grammar.trial import _Bytes
from engine.prompt.grammar.value_types import argument_types
from engine.types import OutputShape
from tests.support.xml_templates import NAMES, written

BYTES = LLTokenizer(TokenizerWrapper(_Bytes(list(MARKS))))
STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
CODE = 'if a < b:\n    print("</parameter>", "\\n")\n</function>\n</tool_call>\n<parameter=x>\n  </parameter>\n'
DEFINITIONS = {
    "Zip": {"type": "string", "pattern": r"^\d{5}$"},
    "Tree": {
        "type": "object",
        "properties": {"n": INTEGER, "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}},
    },
}
# Each key's schema, values that fit it, and texts that a strict tool must not be given for it.
CASES = {
    "text": (STRING, ["7", "True", "null", "", " a ", "\n", "a\n", "[1]", '"é🙂"', CODE, "</parameter>x"], []),
    "count": (INTEGER | {"minimum": 0}, [7, 10**15], ["-1", "7.5", "seven", ""]),
    "whole": (INTEGER, [-3, 10**30], ["07", "1.5"]),
    "ratio": ({"type": "number"}, [0.5, 7, 1e-07, -1e22], ["nan", "1."]),
    "flag": ({"type": "boolean"}, [True, False], ["1", "yes", "None"]),
    "maybe": ({"type": ["string", "null"]}, [None, "7", "True", "Nonesuch", "nul"], []),
    "openapi": (INTEGER | {"nullable": True}, [None, 1], ["a"]),
    "either": ({"anyOf": [STRING, INTEGER]}, [7, "7.5", "7 up", "007", " 7", "None"], []),
    "big": ({"anyOf": [STRING, INTEGER | {"minimum": 10}]}, [12, "7 up", "a"], ["7"]),
    "level": ({"enum": ["1", "None", "low", 2, False]}, ["1", "None", "low", 2, False], ["3", "True", "lo", "null"]),
    "fixed": ({"const": "7"}, ["7"], ["8"]),
    "zip": ({"anyOf": [{"$ref": "#/$defs/Zip"}, NULL]}, ["01234", "12345", None], ["1234", "123456", "a12345"]),
    "found": (STRING | {"pattern": "b|^[c|]$"}, ["abc", "c", "|", "\nb\n"], ["cc", ""]),
    "short": ({"allOf": [STRING, {"minLength": 2}, {"maxLength": 3}]}, ["ab", "é\n🙂"], ["a", "abcd"]),
    "long": ({"anyOf": [STRING | {"maxLength": 10**5}, {"type": "object"}]}, [CODE, {"a": 1}], ["{a"]),
    "tree": ({"$ref": "#/$defs/Tree"}, [{"n": 1, "kids": [{"kids": []}]}], ['{"n": "1"}', "[]"]),
    "lines": ({"type": "array", "items": STRING}, [[], ["7", CODE]], ["[7]", "a"]),
    "some": ({"oneOf": [STRING, {"type": "array", "items": INTEGER}]}, ["a", "{}", [1, 2]], ['["a"]']),
    "free": ({}, ["a", 7, 0.5, True, None, [None], {"a": True}, "[draft] a", "[NaN]", '"a"'], []),
    "a>b é": (STRING, ["1"], []),
}
SCHEMA = {"type": "object", "properties": {key: case[0] for key, case in CASES.items()}, "$defs": DEFINITIONS}


def call(*arguments):
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments)
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


def accepts(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def read(schema, *pieces):
    parser = XmlCallParser(argument_types([Tool("f", None, schema)]))
    events = [event for i, piece in enumerate(pieces, 1) for event in parser.push(piece, last=i == len(pieces))]
    return collect([*events, Finish("stop", None)])


def arguments_of(schema, text):
    [only] = read(schema, text).tool_calls
    return json.loads(only.arguments)


@pytest.fixture(scope="module")
def grammars(engine):
    """The grammar and its fallback for one call of a tool."""

    @cache
    def compiled(schema, strict):
        tools = [Tool("f", None, json.loads(schema), strict)]
        chat = Chat([Message("user", ["Hi"])], tools, ToolChoice("required", parallel=False))
        return compile_grammars(chat, OutputShape(xml_tools=argument_types(tools)), engine.tokenizer, SchemaLimits())

    return lambda schema, strict=True: compiled(json.dumps(schema), strict)


@pytest.mark.parametrize("name", NAMES)
def test_what_a_template_writes_is_allowed_and_read_back(grammars, reference, name):
    each = [{key: value} for key, (_, values, _) in CASES.items() for value in values]
    backwards = {key: CASES[key][1][-1] for key in reversed(CASES)}
    matcher = LLMatcher(BYTES, grammars(SCHEMA)[0], log_level=0)
    for arguments in [*each, backwards, {}]:
        text = written(reference.tokenizer, name, "", ("f", arguments))
        for pieces in ([text], text):
            assert read(SCHEMA, *pieces).tool_calls[0].arguments == json.dumps(arguments, ensure_ascii=False)
        assert matcher.consume_tokens(list(text.encode())), text
        assert matcher.is_accepting()
        matcher.reset()
    for grammar in grammars(SCHEMA, strict=False):
        assert accepts(grammar, written(reference.tokenizer, name, "", ("f", backwards)))


def test_values_that_break_the_schema_are_not_allowed(grammars):
    wrong = [(key, text) for key, (_, _, texts) in CASES.items() for text in texts]
    assert [pair for pair in wrong if accepts(grammars(SCHEMA)[0], call(pair))] == []


@pytest.mark.parametrize("others", [0, 70], ids=["in any order", "in the schema's order"])
def test_each_key_comes_once_and_required_keys_come(grammars, others):
    keys = ["a", "b", *map(str, range(others))]
    grammar, _ = grammars({"properties": dict.fromkeys(keys, INTEGER), "required": ["b"]})
    tried = ["", "a", "b", "ab", "ba", "bb", "aab", "bc"]
    allowed = [keys for keys in tried if accepts(grammar, call(*((key, "1") for key in keys)))]
    assert allowed == (["b", "ab"] if others else ["b", "ab", "ba"])


def test_other_keys_have_their_own_schema(grammars):
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"n": INTEGER}, "additionalProperties": STRING}}}
    text = call(("x", "1"), ("n", "2"), ("nn", "3"))
    assert accepts(grammars(schema)[0], text)
    assert not accepts(grammars(schema)[0], call(("n", "x")))
    assert arguments_of(schema, text) == {"x": "1", "n": 2, "nn": "3"}


def test_an_empty_string_needs_no_line_of_its_own(grammars):
    text = call(("text", "")).replace("\n\n", "\n")
    assert accepts(grammars(SCHEMA)[0], text)
    assert arguments_of(SCHEMA, text) == {"text": ""}


def random_answer(grammar, rng):
    """It favours the characters that end things, and those that make one type look like another."""
    weights = np.full(BYTES.vocab_size, 0.02)
    weights[list(b'\n"]}/0123456789-[{')] = 1
    matcher, text = LLMatcher(BYTES, grammar, log_level=0), b""
    while not matcher.is_accepting():
        closing = list(b"\n</parameter>\n")
        if rng.random() < 0.2 and matcher.validate_tokens(closing) == len(closing):
            tokens = closing
        else:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            tokens = rng.choices(allowed.tolist(), weights[allowed])
        assert matcher.consume_tokens(tokens), matcher.get_error()
        text += bytes(tokens)
    return text.decode()


def test_whatever_a_strict_grammar_allows_fits_the_schema(grammars):
    formats = {name: STRING | {"format": name} for name in ("date", "email", "ipv4", "ipv6", "uuid")}
    properties = {key: schema for key, schema in SCHEMA["properties"].items() if key != "openapi"} | formats
    schema, rng = SCHEMA | {"properties": properties, "required": list(properties)}, random.Random(0)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for _ in range(5):
        validator.validate(arguments_of(schema, random_answer(grammars(schema)[0], rng)))


def test_formats(grammars):
    examples = {
        "date-time": ("2024-02-29T23:59:00.5+01:00", "2023-02-29T23:59:00Z"),
        "time": ("08:30:00Z", "24:00:00Z"),
        "duration": ("P1DT2H30M", "PT"),
        "email": ("a.b+c@example.org", "a..b@example.org"),
        "hostname": ("www.example.org", "-a.org"),
        "ipv6": ("2001:db8::1", "1::2::3"),
        "uri": ("https://example.org:80/a%20b?c=d#e", "example.org/a b"),
    }
    grammar, _ = grammars({"properties": {name: STRING | {"format": name} for name in examples}})
    for name, texts in examples.items():
        assert [accepts(grammar, call((name, text))) for text in texts] == [True, False], name


def doubling(depth):
    chain = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(depth)}
    return {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain | {str(depth): STRING}}


UNENFORCEABLE = {
    '"not"': {"properties": {"a": STRING | {"not": {"const": "b"}}}},
    "format": {"properties": {"a": STRING | {"format": "colour"}}},
    "oneOf": {"properties": {"a": {"oneOf": [STRING, {"const": "b"}]}}},
    "regex": {"properties": {"a": STRING | {"pattern": "(?=x)"}}},
    "names no part": {"properties": {"a": {"$ref": "#/nowhere"}}},
    "one object": {"properties": {"a": STRING}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "patternProperties": {"patternProperties": {"a": STRING}},
    "too complex": doubling(40),
}


@pytest.mark.parametrize("cause", UNENFORCEABLE)
def test_only_a_strict_tool_is_refused_for_its_schema(grammars, cause):
    with pytest.raises(RequestError, match=cause):
        grammars(UNENFORCEABLE[cause])
    assert accepts(grammars(UNENFORCEABLE[cause], strict=False)[0], call(("a", "x")))


def test_the_fallback_allows_any_arguments_that_still_make_json(grammars):
    _, fallback = grammars(SCHEMA, strict=False)
    text = call(("count", "many"), ("new", "[1"), ("lines", '{"a": 1}'), ("tree", "None"))
    assert accepts(fallback, text)
    assert not accepts(fallback, call(("lines", "[1")))
    assert arguments_of(SCHEMA, text) == {"count": "many", "new": "[1", "lines": {"a": 1}, "tree": None}


PIECES = ["\n", "<", "</parameter>", "<parameter=", ">", "<tool_call>", "</function>", '"', "\\", "7", "None", "[", "]"]
TRICKY = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(max_examples=80)
@given(TRICKY, st.lists(st.lists(st.tuples(st.sampled_from(list(CASES)), TRICKY), max_size=2), max_size=2), st.data())
def test_the_parser_does_not_depend_on_where_tokens_end_even_in_an_answer_cut_short(content, calls, data):
    text = content + "\n\n" + "\n".join(call(*arguments) for arguments in calls)
    text = text[: len(text) - data.draw(st.integers(0, len(text)))]
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    whole, cut = read(SCHEMA, text), read(SCHEMA, *(text[a:b] for a, b in itertools.pairwise(cuts)))
    assert (cut.text, [c[:2] for c in cut.tool_calls]) == (whole.text, [c[:2] for c in whole.tool_calls])
    assert whole.text == (content if "<tool_call>\n<function=" in text else text)


@pytest.mark.parametrize(
    ("key", "text", "sent"),
    [("text", "7 <b", '"7 <b'), ("maybe", "Not", '"Not'), ("maybe", "Non", ""), ("lines", '["a', '["a')],
)
def test_a_value_is_sent_as_soon_as_its_type_is_certain(key, text, sent):
    parser = XmlCallParser(argument_types([Tool("f", None, SCHEMA)]))
    start, *rest = parser.push(f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}", last=False)
    assert start.name == "f"
    assert all(isinstance(event, ToolCallArguments) for event in rest)
    assert "".join(event.text for event in rest) == f'{{"{key}": {sent}'

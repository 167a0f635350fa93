"""Structured output from random weights, through the real clients. jsonschema, pydantic and `re` judge it."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import ChatOpenAI

from tests.support.http import client_of
from tests.support.steering import wanting
from tests.support.tgi import http

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "$defs": {"tag": {"anyOf": [{"enum": ["é", None]}, {"type": "string", "pattern": r"^\d\d$"}]}},
}
SMALL = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)


def post(api, **fields):
    body = {"messages": HI, "max_tokens": 600, "temperature": 1, "seed": 0} | fields
    return http.post(f"{api.url}/v1/chat/completions", content=json.dumps(body))


def answers(api, **fields):
    choices = post(api, **fields).raise_for_status().json()["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


def test_a_finite_schema_finishes_and_validates(api):
    texts = answers(api, guided_json=SCHEMA, n=4)
    assert len(set(texts)) == 4
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_model_that_wants_only_whitespace_finishes(api):
    bias = dict.fromkeys(api.engine.tokenizer.encode(" \n\t\r"), 100)
    [text] = answers(api, guided_json=SMALL | {"x-guidance": {"whitespace_pattern": " +"}}, logit_bias=bias)
    jsonschema.validate(json.loads(text), SMALL)


SPELLINGS = {
    "OpenAI": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SMALL}}},
    "TGI json": {"response_format": {"type": "json", "value": SMALL}},
    "TGI text": {"response_format": {"type": "json", "value": json.dumps(SMALL)}},
    "TGI json_schema": {"response_format": {"type": "json_schema", "value": {"schema": SMALL}}},
    "TGI json_object": {"response_format": {"type": "json_object", "value": SMALL}},
    "llama.cpp": {"response_format": {"type": "json_object", "schema": SMALL}},
    "vLLM": {"structured_outputs": {"json": SMALL}},
    "vLLM in JSON mode": {"guided_json": SMALL, "response_format": {"type": "json_object"}},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_schema(api, spelling):
    [text] = answers(api, **SPELLINGS[spelling])
    jsonschema.validate(json.loads(text), SMALL)


PATTERN = r"^(?i:ok|no)/\d{2}\s\W[é世]$"
CHOICES = ['a "b"', "e\u0301", "<|im_end|>", "x\n\x7f😀", ""]  # the tokenizer would normalize the second


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": PATTERN},
        {"structured_outputs": {"regex": PATTERN}},
        {"response_format": {"type": "regex", "value": PATTERN}},
    ],
    ids=["guided", "structured", "TGI"],
)
def test_a_regex(api, fields):
    assert all(re.fullmatch(PATTERN, text, re.ASCII) for text in answers(api, n=3, **fields))


@pytest.mark.parametrize("fields", [{"guided_choice": CHOICES}, {"structured_outputs": {"choice": CHOICES}}])
def test_each_choice_can_be_reached_and_nothing_else(api, fields):
    assert set(answers(api, n=16, temperature=100, **fields)) == set(CHOICES)


@pytest.mark.parametrize("fields", [{"response_format": {"type": "json_object"}}, {"guided_json": {"type": "object"}}])
def test_json_mode_allows_any_object_and_nothing_after_it(api, fields):
    text = '{\n  "a": [1.5, {"b": null}],\n  "é": "\\n\\u00e9"\n}'
    with wanting(api.engine, text + " Anything else?"):
        assert answers(api, **fields) == [text]


@pytest.mark.parametrize(
    "schema",
    [
        SMALL | {"additionalProperties": True},
        SMALL | {"required": ["a", "b"]},
        {"allOf": [SMALL, {"properties": {"b": {"type": "integer"}}}]},
    ],
    ids=["says so", "requires it", "combines"],
)
def test_a_schema_may_allow_unlisted_keys(api, schema):
    with wanting(api.engine, '{"a":true,"b":1}'):
        assert answers(api, guided_json=schema) == ['{"a":true,"b":1}']


def test_an_escaped_key_cannot_replace_a_listed_one(api):
    with wanting(api.engine, r'{"a":true,"\u0061":1}'):
        [choice] = post(api, guided_json=SMALL | {"additionalProperties": True}, max_tokens=22).json()["choices"]
    assert r'"\u0061":1' not in choice["message"]["content"]


def test_an_answer_that_a_stop_string_cuts_is_not_called_finished(api):
    [choice] = post(api, guided_json=SMALL, stop=":").json()["choices"]
    assert choice["finish_reason"] == "length"
    assert answers(api, guided_json=SMALL, stop=["<|im_end|>", "User"])


def test_openai_parses_into_a_model(api):
    completions = client_of(api).chat.completions
    arguments = {"model": "m", "messages": HI, "response_format": Pet, "max_tokens": 400}
    parsed = completions.parse(**arguments).choices[0].message.parsed
    assert isinstance(parsed, Pet)
    with completions.stream(**arguments) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed


def test_hugging_faces_client(api):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SMALL}}
    reply = InferenceClient(base_url=api.url, api_key="-").chat_completion(HI, response_format=form, max_tokens=400)
    jsonschema.validate(json.loads(reply.choices[0].message.content), SMALL)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain(api, method):
    model = ChatOpenAI(base_url=f"{api.url}/v1", api_key="-", model="m", max_tokens=400, max_retries=0)
    assert isinstance(model.with_structured_output(Pet, method=method).invoke("Hi"), Pet)


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


CHAIN = {"$ref": "#/d/0", "d": {str(i): {"items": {"$ref": f"#/d/{i + 1}"}} for i in range(1700)} | {"1700": {}}}
BAD = {
    "not JSON": ("guided_json", "{", "not valid JSON"),
    "not a schema": ("guided_json", [1], "must be a JSON schema"),
    "bad type": ("guided_json", {"type": "text"}, "Invalid type: text"),
    "unsupported": ("guided_json", {"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    "repeated keys": ("guided_json", {"items": {"minProperties": 2}}, "minProperties"),
    "rounded": ("guided_json", {"const": 2**53 + 1}, "2^53"),
    "dangling": ("guided_json", {"$ref": "#/$defs/gone"}, "gone"),
    "empty": ("guided_json", {"$ref": "#"}, "no answer fits"),
    "NaN": ("guided_json", {"minimum": float("nan")}, "NaN"),
    "large": ("guided_json", {"description": "x" * 2**16}, "65536 bytes (--max-schema-bytes)"),
    "deep": ("guided_json", nested(65), "64 (--max-schema-depth)"),
    "slow": ("guided_json", {"type": "integer", "multipleOf": 99999989}, "too complex"),
    "overflows the stack": ("guided_json", CHAIN, "too complex"),
    "regex": ("guided_regex", "(a", "unclosed group"),
    "backslash": ("guided_regex", "a\\", "must be a regular expression"),
    "half a pair": ("guided_regex", "\ud83d", "surrogate"),
    "no choices": ("guided_choice", [], "one or more strings"),
    "grammar": ("guided_grammar", "start: other", 'unknown name: "other"'),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_constraint_is_refused_before_the_stream(api, case):
    field, value, cause = BAD[case]
    response = post(api, stream=True, **{field: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_json": SMALL, "guided_regex": "a"}, "guided_regex"),
        ({"guided_json": SMALL, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ],
)
def test_fields_that_do_not_go_together(api, fields, param):
    assert post(api, **fields).json()["error"]["param"] == param

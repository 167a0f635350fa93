"""The limits that belong to no one kind of input."""

import gzip
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from deployments.api.http import body as wire
from deployments.api.http import routing
from engine.errors import RequestError
from tests.support.api import local_api
from tests.support.chats import as_openai, png, user
from tests.support.http import post
from tests.support.tgi import http

HI = {"role": "user", "content": "Hi"}
TOOL = {"function": {"name": "f"}}


@pytest.fixture(scope="module")
def few(make_engine):
    with local_api(make_engine(), max_messages=4, max_content_parts=6, max_tools=2, max_json_values=200) as api:
        yield api


@pytest.mark.parametrize(("stop", "flag"), [(["x"] * 33, "--max-stop-sequences"), ("x" * 1025, "--max-stop-length")])
def test_stop_strings(api, stop, flag):
    response = post(api, stop=stop)
    assert response.status_code == 400
    assert flag in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        ({"messages": [HI] * 5}, "--max-messages"),
        ({"messages": [HI | {"content": [{"type": "text", "text": "a"}] * 4}] * 2}, "--max-content-parts"),
        ({"messages": [{"role": "assistant", "tool_calls": [TOOL] * 7}]}, "--max-content-parts"),
        ({"tools": [TOOL] * 3}, "--max-tools"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [TOOL] * 3}}}, "--max-tools"),
        ({"metadata": [[]] * 200}, "--max-json-values"),
    ],
)
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/chat_tokenize", "/invocations"])
def test_counts_are_checked_before_anything_is_built(few, monkeypatch, route, body, flag):
    built = []
    monkeypatch.setattr(routing, "validate", lambda *arguments: built.append(arguments))
    response = http.post(few.url + route, json={"messages": [HI]} | body)
    assert response.status_code in (400, 422)
    assert f"({flag})" in response.text
    assert not built


def test_a_request_at_those_limits_is_served(few):
    parts = [{"type": "text", "text": '[{,"\\' * 50}] * 2
    assert post(few, messages=[*[HI | {"content": parts}] * 3, HI], max_tokens=1).status_code == 200


TEXTS = st.text(',[{"\\a', max_size=6)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    max_leaves=12,
)


def values_in(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(values_in, children))


@given(VALUES, st.integers(1, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_values_are_counted_exactly_wherever_the_slices_end(value, size, encoding):
    body, count = json.dumps([value]).encode(encoding), values_in([value])
    with mock.patch.object(wire, "_COUNTING_SLICE", size):
        assert wire.parse_json(body, count) == [value]
        with pytest.raises(RequestError, match="--max-json-values"):
            wire.parse_json(body, count - 1)


@pytest.fixture(scope="module")
def short(make_engine):
    with local_api(make_engine(max_total_tokens=256)) as api:
        yield api


OVERFLOWS = {
    "prompt": {"messages": [HI | {"content": "7 " * 200}]},
    "megabytes": {"messages": [HI | {"content": "7 " * 100_000}]},
    "messages": {"messages": [HI] * 100},
    "image": {"messages": as_openai(user(png(560, 560)))},
    "answer": {"messages": [HI], "max_tokens": 300},
}


@pytest.mark.parametrize("case", OVERFLOWS)
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_worded_and_coded_as_openais(short, case, stream):
    error = post(short, stream=stream, **OVERFLOWS[case]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 256 tokens.")  # LiteLLM goes by this


def test_only_an_overflow_has_that_code(short):
    completion = http.post(f"{short.url}/v1/completions", json={"prompt": "7 " * 200}).json()["error"]
    assert (completion["code"], completion["param"]) == ("context_length_exceeded", "prompt")
    assert post(short, top_p=2).json()["error"]["code"] is None


def test_langchain_recognises_an_overflow(short):
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(base_url=f"{short.url}/v1", api_key="-", model="m", max_retries=0).invoke("7 " * 200)


@pytest.mark.parametrize(("encoding", "status"), [("gzip", 415), ("BR", 415), ("identity", 200), ("UTF-8", 200)])
def test_a_compressed_body_is_refused_by_its_encoding(api, encoding, status):
    body = json.dumps({"messages": [HI], "max_tokens": 1}).encode()
    content, headers = gzip.compress(body) if status == 415 else body, {"Content-Encoding": encoding}
    response = http.post(f"{api.url}/v1/chat/completions", content=content, headers=headers)
    assert response.status_code == status
    assert status == 200 or f"Content-Encoding {encoding.lower()}" in response.text


@pytest.mark.parametrize("path", ["/ping", "/health", "/info", "/v1/models", "/", "/docs", "/metrics"])
def test_head_works_wherever_get_does(api, path):
    assert http.head(api.url + path).status_code == 200

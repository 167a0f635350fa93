"""For a longer run: FUZZ_EXAMPLES=500 FUZZ_SEED=1 pytest tests/deployments/api/test_openapi.py"""

import html
import os
import re
import socket
from dataclasses import replace
from urllib.parse import urlsplit

import hypothesis
import jsonschema
import pytest
import schemathesis
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from deployments.api.openapi.page import render_page
from deployments.api.openapi.spec import build_spec
from deployments.api.routes import create_api
from tests.support.chats import A, as_openai, data_url, png, user
from tests.support.tgi import events_of, http

SPEC = build_spec(has_key=False)
POSTS = [path for path, verbs in SPEC["paths"].items() if "post" in verbs]
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
FUZZED = POSTS if EXAMPLES else ["/v1/chat/completions", "/v1/completions", "/", "/tokenize"]  # each body, once
PICTURE = data_url(png(30, 30))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def schema(api):
    return schemathesis.openapi.from_url(f"{api.url}/openapi.json")


@pytest.fixture
def contained(api, monkeypatch):
    """No generated URL is looked up or connected to, and no answer takes more than three tokens."""
    own = ("127.0.0.1", urlsplit(api.url).port)
    look_up, connect, generate = socket.getaddrinfo, socket.socket.connect, api.service.model.generate

    def look_up_only_the_server(host, port, *args, **options):
        if (host, port) != own:
            raise socket.gaierror("refused by the test")
        return look_up(host, port, *args, **options)

    def connect_only_to_the_server(self, address):
        if address != own:
            raise ConnectionRefusedError("refused by the test")
        return connect(self, address)

    def briefly(request, *args):
        sampling = replace(request.sampling, max_tokens=min(request.sampling.max_tokens, 3))
        return generate(replace(request, sampling=sampling), *args)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_only_the_server)
    monkeypatch.setattr(socket.socket, "connect", connect_only_to_the_server)
    monkeypatch.setattr(api.service.model, "generate", briefly)


def with_pictures(value, key=None):
    """Makes half of the URLs real, since a random one is always refused."""
    if isinstance(value, dict):
        return {name: with_pictures(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_pictures(item, key) for item in value]
    is_url = key in ("url", "image_url", "image", "video") and isinstance(value, str)
    return PICTURE if is_url and len(value) % 2 == 0 else value


def test_the_spec_is_valid_and_has_every_route(api, schema):
    schema.validate()
    served = {
        (route.path, verb.lower())
        for route in create_api(api.service, None).routes
        for verb in route.methods - {"HEAD"}
        if route.include_in_schema
    }
    assert {(path, verb) for path, verbs in SPEC["paths"].items() for verb in verbs} == served


def test_examples_work_and_replies_fit_the_spec(schema):
    for path, verbs in SPEC["paths"].items():
        [(verb, described)] = verbs.items()
        body = {"body": described["requestBody"]["content"]["application/json"]["example"]} if verb == "post" else {}
        assert schema[path][verb].Case(**body).call_and_validate(checks=CHECKS).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_replies_have_no_field_that_the_spec_lacks(api, stream):
    closed = {name: {"additionalProperties": False} | schema for name, schema in SPEC["components"]["schemas"].items()}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    chat = {"messages": as_openai(user(A)), "max_tokens": 2, "stream_options": {"include_usage": True}}
    for path, body in [
        ("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 1}),
        ("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": "required", "max_tokens": 60}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2, "logprobs": 1}),
        ("/", {"inputs": "Hi", "parameters": {"max_new_tokens": 2, "details": True, "top_n_tokens": 1}}),
    ]:
        response = http.post(api.url + path, json=body | {"stream": stream}).raise_for_status()
        content = SPEC["paths"][path]["post"]["responses"]["200"]["content"]
        event = content["text/event-stream"]["schema"]["properties"]["data"]["anyOf"][0]["contentSchema"]
        shape = (event if stream else content["application/json"]["schema"]) | {"components": {"schemas": closed}}
        for reply in events_of(response) if stream else [response.json()]:
            jsonschema.Draft202012Validator(shape).validate(reply)


@pytest.mark.usefixtures("contained")
@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", FUZZED)
def test_generated_requests_cause_no_failure_hang_or_leak(api, schema, path, mode):
    @hypothesis.seed(int(os.environ.get("FUZZ_SEED", 0)))
    @hypothesis.settings(max_examples=EXAMPLES or 6, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def send(case):
        case.body = with_pictures(case.body)
        while True:  # without the field at fault, until the request gets as far as the model
            response = case.call_and_validate(checks=CHECKS, timeout=30)
            at_fault = re.match(r"\w*", (response.status_code == 400 and response.json()["error"]["param"]) or "")[0]
            if not isinstance(case.body, dict) or at_fault not in case.body:
                break
            case.body = {key: value for key, value in case.body.items() if key != at_fault}

    send()
    api.assert_nothing_is_held()


def test_the_page_shows_everything_and_needs_nothing_else(api):
    response = http.get(f"{api.url}/docs")
    page = response.text
    assert response.headers["content-type"].startswith("text/html")
    anchors = set(re.findall(r'id="(.*?)"', page))
    assert anchors >= {*SPEC["components"]["schemas"], *(f"POST{path}" for path in POSTS)}
    links = set(re.findall(r'(?:href|src)="(.*?)"', page))
    assert links - {f"#{anchor}" for anchor in anchors} == {"openapi.json", "./"}
    assert "<code>max_new_tokens</code></td><td>integer ≥ 1" in page


def section(name):
    return re.search(rf'<section id="{name}">(.*?)</section>', render_page(SPEC), re.DOTALL)[1]


def test_the_chat_routes_example_has_a_picture_and_works_as_shown(api):
    shown = html.unescape(re.search("<pre>(.*?)</pre>", section("POST/v1/chat/completions"), re.DOTALL)[1])
    reply = http.post(f"{api.url}/v1/chat/completions", content=shown).raise_for_status().json()
    assert [(item["type"], item["width"], item["height"]) for item in reply["media"]] == [("image", 28, 28)]


def test_a_route_shows_the_description_of_each_of_its_fields():
    rows = re.findall(r"<tr><td><code>(\w+)</code></td><td>.*?</td><td>(.*?)</td>", section("POST/generate"), re.DOTALL)
    assert [name for name, _ in rows] == ["inputs", "parameters"]
    assert rows[0][1].startswith("<b>Required.</b> The prompt, which gets no chat template. <code>![](url)</code>")


def test_every_field_of_a_chat_request_has_a_description():
    schemas, names = SPEC["components"]["schemas"], ["ChatRequest"]
    for name in names:  # it grows by the objects that each refers to
        names += sorted(set(re.findall(r"#/components/schemas/([\w-]+)", str(schemas[name]))) - set(names))
    assert {"ChatMessage", "ImageUrl", "MediaOptions"} <= set(names)
    fields = {f"{name}.{key}": field for name in names for key, field in schemas[name].get("properties", {}).items()}
    assert [name for name, field in fields.items() if not field.get("description")] == []


def test_the_page_escapes_the_specs_text():
    page = render_page(SPEC | {"info": SPEC["info"] | {"description": "`<|box_start|>` <b>"}})
    assert "<code>&lt;|box_start|&gt;</code> &lt;b&gt;" in page

"""For a longer run: FUZZ_EXAMPLES=500 FUZZ_SEED=1 pytest tests/deployments/api/test_openapi.py"""

import os
import re
import socket
from dataclasses import replace
from types import SimpleNamespace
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

from deployments.api.routes import create_api
from deployments.settings import Settings
from tests.support.api import local_api
from tests.support.chats import A, as_openai, data_url, png, user
from tests.support.tgi import events_of, http

SPEC = create_api(SimpleNamespace(settings=Settings()), None).openapi()
POSTS = [path for path, verbs in SPEC["paths"].items() if "post" in verbs]
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
RETRIEVAL = ["/v1/embeddings", "/pooling", "/v1/score", "/v1/rerank"]
SAME_BODIES = ["/generate", "/generate_stream", "/invocations", "/chat_tokenize"]  # as other routes have
FUZZED = [path for path in POSTS if EXAMPLES or path not in SAME_BODIES]
PICTURE = data_url(png(30, 30))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def serving(api, make_engine):
    """For a path, a server whose model can answer it, and that server's schema."""
    with local_api(make_engine(task="embed")) as embedding:
        chat, retrieval = (
            (each, schemathesis.openapi.from_url(f"{each.url}/openapi.json")) for each in (api, embedding)
        )
        yield lambda path: retrieval if path in RETRIEVAL else chat


@pytest.fixture
def contained(serving, path, monkeypatch):
    """No generated URL is looked up or connected to, and no answer takes more than three tokens."""
    api, first = serving(path)[0], "/pooling" if path in RETRIEVAL else "/generate"
    http.post(api.url + first, json=example_of(SPEC["paths"][first]["post"])).raise_for_status()  # the relay connects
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


def example_of(operation):
    return operation["requestBody"]["content"]["application/json"]["schema"]["examples"][0]


def test_the_spec_is_valid_and_has_every_route(serving):
    serving("/")[1].validate()
    posts = "/v1/chat/completions /v1/completions / /generate /generate_stream /invocations /tokenize /chat_tokenize"
    posts += " /v1/responses /v1/messages /v1/messages/count_tokens /detokenize"
    assert set(POSTS) == {*posts.split(), *RETRIEVAL}
    assert set(SPEC["paths"]) - set(POSTS) == {"/v1/models", "/info", "/health", "/ping", "/metrics", "/version"}


def test_examples_work_and_replies_fit_the_spec(serving):
    for path, verbs in SPEC["paths"].items():
        [(verb, described)] = verbs.items()
        body = {"body": example_of(described)} if verb == "post" else {}
        assert serving(path)[1][path][verb].Case(**body).call_and_validate(checks=CHECKS).status_code == 200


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
        content = SPEC["paths"][path]["post"]["responses"]["2XX" if stream else "200"]["content"]
        shape = content["application/json"]["schema"] | {"components": {"schemas": closed}}
        for reply in events_of(response) if stream else [response.json()]:
            jsonschema.Draft202012Validator(shape).validate(reply)


@pytest.mark.usefixtures("contained")
@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", FUZZED)
def test_generated_requests_cause_no_failure_hang_or_leak(serving, path, mode):
    api, schema = serving(path)

    @hypothesis.seed(int(os.environ.get("FUZZ_SEED", 0)))
    @hypothesis.settings(max_examples=EXAMPLES or 6, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def send(case):
        case.body = with_pictures(case.body)
        while True:  # without the field at fault, until the request gets as far as the model
            response = case.call_and_validate(checks=CHECKS, timeout=30)
            error = response.json()["error"] if response.status_code == 400 else {}
            at_fault = re.match(r"\w*", error.get("param") or error.get("message", ""))[0]  # Anthropic has no `param`
            if not isinstance(case.body, dict) or at_fault not in case.body:
                break
            case.body = {key: value for key, value in case.body.items() if key != at_fault}

    send()
    api.assert_nothing_is_held()


def test_the_chat_routes_example_has_a_picture(api):
    example = example_of(SPEC["paths"]["/v1/chat/completions"]["post"])
    reply = http.post(f"{api.url}/v1/chat/completions", json=example).raise_for_status().json()
    assert [(item["type"], item["width"], item["height"]) for item in reply["media"]] == [("image", 28, 28)]


def test_every_field_of_a_request_has_a_description():
    bodies = [SPEC["paths"][path]["post"]["requestBody"] for path in POSTS if path.startswith("/v1/")]
    schemas, names = SPEC["components"]["schemas"], sorted(set(re.findall(r"/schemas/([\w-]+)", str(bodies))))
    for name in names:  # it grows by the objects that each refers to
        names += sorted(set(re.findall(r"#/components/schemas/([\w-]+)", str(schemas[name]))) - set(names))
    assert {"ChatMessage", "ImageUrl", "MediaOptions"} <= set(names)
    fields = {f"{name}.{key}": field for name in names for key, field in schemas[name].get("properties", {}).items()}
    assert [name for name, field in fields.items() if not field.get("description")] == []

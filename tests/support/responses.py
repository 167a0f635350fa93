"""What the tests of `/v1/responses` share: steering several answers, and checking replies against OpenAI's types."""

import json
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import jsonschema
from openai.types.responses import Response, ResponseStreamEvent

from deployments.api.routes import create_api
from deployments.settings import Settings
from tests.support.steering import wanting
from tests.support.tgi import http

OURS = ("media", "boxes", "finish_reason", "repetition_retries", "discarded_tokens")
EVENT_TYPES = {
    get_args(kind.model_fields["type"].annotation)[0]: kind for kind in get_args(get_args(ResponseStreamEvent)[0])
}


def json_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def answering(api, *texts):
    """The model wants to write these texts, one for each request. It must get as many requests."""
    script, generate = list(texts), api.service.model.generate
    with ExitStack() as steering:

        def steered(*arguments):
            steering.close()
            steering.enter_context(wanting(api.engine, script.pop(0)))
            return generate(*arguments)

        with mock.patch.object(api.service.model, "generate", steered):
            yield
    assert not script


def post(api, **fields):
    return http.post(f"{api.url}/v1/responses", json={"input": "Hi", "max_output_tokens": 200} | fields)


def respond(api, stream=False, **fields):
    """The final response. It, and every event before it, is checked."""
    if stream:
        return checked_events(post(api, stream=True, **fields))[-1]["response"]
    reply = post(api, **fields)
    assert reply.status_code == 200, reply.text
    _our_schema("ResponseObject").validate(response := reply.json())
    Response.model_validate(_standard(response), strict=True, extra="forbid")
    return response


def checked_events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    events = []
    for number, block in enumerate(reply.text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        _our_schema("ResponseEvent").validate(event)
        standard = {
            key: _standard(value) if key == "response" else value for key, value in event.items() if key != "error"
        }
        EVENT_TYPES[event["type"]].model_validate(standard, strict=True, extra="forbid")
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    _assert_the_events_build(events[-1]["response"], events)
    return events


def _standard(response):
    """Without our own members, and `store`, which OpenAI sends but its client has no field for."""
    return {key: value for key, value in response.items() if key not in ("store", *OURS)}


def _assert_the_events_build(response, events):
    assert {event["output_index"] for event in events if "output_index" in event} == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        text = item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == text
        if response["status"] != "failed":
            assert own[-1]["item"] == item
            assert {event.get("text", event.get("arguments", text)) for event in own} == {text}


@cache
def _our_schema(name):
    return jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": _closed_components()})


@cache
def _closed_components():
    schemas = create_api(SimpleNamespace(settings=Settings()), None).openapi()["components"]["schemas"]
    return {"schemas": {name: {"additionalProperties": False} | schema for name, schema in schemas.items()}}

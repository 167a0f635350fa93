"""TGI's published schemas, and what the tests of its routes share."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import httpx
import jsonschema
import pytest

_PUBLISHED = Path(__file__).parents[3] / "shared/data/tgi-openapi.json"

needs_tgi_spec = pytest.mark.skipif(not _PUBLISHED.exists(), reason=f"TGI's docs/openapi.json is not at {_PUBLISHED}")
http = httpx.Client(timeout=120)  # one for all, since making one takes longer than a request


def assert_fits_tgi(value, schema_name):
    schema = {"$ref": f"#/components/schemas/{schema_name}", "components": _components()}
    jsonschema.Draft202012Validator(schema).validate(value)


@cache
def _components():
    def with_null(node):  # OpenAPI 3.0's `nullable` is not JSON Schema
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    return json.loads(_PUBLISHED.read_text(), object_hook=with_null)["components"]


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    data = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    events = [json.loads(item) for item in data if item != "[DONE]"]
    assert events, response.text  # or a loop that checks each one would check nothing
    return events


@contextmanager
def scripted(api, token_ids):
    """The model draws these tokens. None stands for logits that are not finite."""
    script, scheduler = iter(token_ids), api.engine.scheduler
    finish_step = scheduler.finish_step

    def replaced(result):
        live = [name for name in result.token_ids if name in scheduler.running]  # a step may be one too many
        return finish_step(result._replace(token_ids={name: [next(script)] for name in live}))

    # A step that is planned ahead would read the model's own token, and whether one is depends on timing.
    with mock.patch.multiple(scheduler, finish_step=replaced, plan_ahead=lambda: None):
        yield

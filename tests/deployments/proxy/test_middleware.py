"""The middleware in Serve's proxy, around a stand-in for Serve. test_lifecycle.py tries it in the real one."""

import asyncio

import httpx
import pytest
from anthropic.types import ErrorResponse
from ray.serve._private.http_util import convert_object_to_asgi_messages, parse_request_timeout_header

from deployments.proxy.middleware import ProxyErrors


def ask(path, status=None, content="Serve's own text.", headers=None):
    """Also gives the timeout that Serve would have read. Without a status, Serve sends nothing."""
    timeouts = []

    async def serve(scope, receive, send):
        timeouts.append(parse_request_timeout_header(dict(scope["headers"]), None))
        for message in convert_object_to_asgi_messages(content, status_code=status) if status else []:
            await send(message)

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(ProxyErrors(serve)), base_url="http://a") as client:
            return await client.get(path, headers=headers)

    return asyncio.run(get()), timeouts[0]


@pytest.mark.parametrize(
    ("path", "given", "expected"),
    [
        ("/v1/chat/completions", None, 503),
        ("/v1/models", 404, 503),  # the application has no route yet
        ("/v1/completions", 503, 503),
        ("/v1/completions", 429, 429),
        ("/v1/completions", 408, 408),
        ("/health", 408, 503),
    ],
)
def test_serves_own_failures_become_the_apis_errors(path, given, expected):
    reply, _ = ask(path, given)
    assert reply.status_code == expected
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


def test_tgis_routes_get_tgis_shape():
    reply, _ = ask("/generate")
    assert (reply.status_code, reply.json()["error_type"]) == (503, "healthcheck")


@pytest.mark.parametrize(
    ("given", "status", "kind"),
    [(None, 503, "overloaded_error"), (429, 429, "rate_limit_error"), (408, 408, "timeout_error")],
)
def test_anthropics_routes_get_anthropics_shape(given, status, kind):
    reply, _ = ask("/v1/messages/count_tokens", given)
    error = ErrorResponse.model_validate(reply.json(), strict=True, extra="forbid").error
    assert (reply.status_code, error.type) == (status, kind)


@pytest.mark.parametrize(("path", "status"), [("/-/healthz", 503), ("/another/app", 404), ("/metrics", 200)])
def test_other_plain_text_is_left_alone(path, status):
    reply, _ = ask(path, status)
    assert (reply.status_code, reply.text) == (status, "Serve's own text.")


def test_the_apis_own_errors_are_left_alone():
    reply, _ = ask("/v1/nothing", 404, {"error": "ours"})
    assert (reply.status_code, reply.json()) == (404, {"error": "ours"})


def test_only_probes_get_a_timeout_and_a_client_may_choose_another():
    assert [ask(path, 200)[1] for path in ("/health", "/ping", "/v1/chat/completions")] == [5, 5, None]
    assert ask("/health", 200, headers={"X-Request-Timeout-Seconds": "60"})[1] == 60

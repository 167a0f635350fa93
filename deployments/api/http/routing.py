"""Routes that FastAPI describes from their signatures, but whose bodies we read ourselves.

FastAPI would read and validate a whole body before the request is admitted, and do so on the event loop.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, get_args, get_type_hints

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from deployments.api.http.body import parse_json, read_body, validate
from deployments.api.http.counts import check_counts
from deployments.ingress.exchange import Exchange
from deployments.ingress.service import Service
from deployments.ingress.threads import aside_if_large
from deployments.settings import Settings
from engine.errors import RequestError


async def _authorized(http: Request) -> Service:
    http.app.state.service.authorize(http.headers)
    return http.app.state.service


Authorized = Annotated[Service, Depends(_authorized)]  # for a GET that needs the key
Accepted = Annotated[Exchange, Depends(lambda: None)]  # for a POST. `_ExchangeRoute` gives the value.


def api_router(tag: str, error: Any) -> APIRouter:
    """Each POST on it is a function of a `body` and an `exchange`. `error` is the type of an error's JSON."""
    refused = {"model": error, "description": "The request was refused. The message names the field or the limit."}
    failed = {"model": error, "description": "The model failed on this request, or cannot be reached."}
    return APIRouter(tags=[tag], route_class=_ExchangeRoute, responses={"4XX": refused, "5XX": failed})


def streams(chunk: Any) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that can stream."""
    description = "The data of each server-sent event in a stream. One that fails ends with an error's body."
    return {200: {"content": {"text/event-stream": {}}}, "2XX": {"model": chunk, "description": description}}


class _ExchangeRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        if self.methods != {"POST"}:
            return super().get_route_handler()
        endpoint: Callable[..., Awaitable[Response]] = self.endpoint
        kind = body_type(endpoint)

        async def read(http: Request, exchange: Exchange) -> BaseModel:
            settings = exchange.service.settings
            body = await read_body(http, settings.payload_limit, exchange.hold_body)
            return await aside_if_large(len(body), partial(_parse, body, kind, settings))

        async def handle(http: Request) -> Response:
            async with http.app.state.service.accept(self.path, http.headers) as exchange:
                return await endpoint(await read(http, exchange), exchange)

        return handle


def body_type(endpoint: Callable[..., Any]) -> Any:
    return get_type_hints(endpoint)["body"]


def _parse(body: bytes, kind: Any, settings: Settings) -> BaseModel:
    return typed_body(parse_json(body, settings.max_json_values), kind, settings)


def typed_body(data: Any, kind: Any, settings: Settings) -> BaseModel:
    """Of a union, the body is the first member whose one required field it has."""
    check_counts(data, settings)
    if not isinstance(data, dict):
        raise RequestError("The request: Input should be an object.")
    if not (members := get_args(kind)):
        return validate(kind, data)
    by_field = {name: member for member in members for name, f in member.model_fields.items() if f.is_required()}
    for name, member in by_field.items():
        if data.get(name) is not None:
            return validate(member, data)
    *others, last = by_field
    raise RequestError(f"The body must be an object with {', '.join(others)} or {last}.")

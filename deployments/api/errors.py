"""Errors in OpenAI's shape."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from engine.errors import ContextOverflow, RequestError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, retry: bool = True
    ) -> None:
        """`retry` is false if sending the same request again could do harm."""
        super().__init__(message)
        self.status, self.param, self.code, self.retry = status, param, code, retry

    def headers(self) -> dict[str, str]:
        if not self.retry:
            return {"X-Should-Retry": "false"}  # OpenAI's clients repeat a 5xx unless they get this
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unavailable(message: str, retry: bool = True) -> ApiError:
    return ApiError(503, message, code="model_unavailable", retry=retry)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, RequestError):
        return ApiError(
            400, str(error), error.param, "context_length_exceeded" if isinstance(error, ContextOverflow) else None
        )
    if isinstance(error, ApiError):
        return error
    return ApiError(500, "The server failed on this request. Its log has the cause.")


Dialect = Callable[[ApiError], tuple[int, dict[str, Any]]]  # another API's status and body for an error


def install_error_handlers(app: FastAPI, dialects: Mapping[str, Dialect]) -> None:
    """`dialects` holds the routes, by path, whose clients expect another shape."""

    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            headers = dict(error.headers or {})
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        else:  # Starlette raises an unexpected one again afterwards, so it is logged
            error = as_api_error(error)
            headers = error.headers()
        dialect = dialects.get(getattr(request.scope.get("route"), "path", ""))
        status, body = dialect(error) if dialect else (error.status, error.body())
        # With ASCII escapes, since a message may quote text that UTF-8 cannot encode.
        return Response(json.dumps(body), status, headers, "application/json")

    for kind in (ApiError, RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)

"""Errors in OpenAI's shape."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from engine.errors import RequestError


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="model_unavailable")


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        headers = {}
        if isinstance(error, RequestError):
            error = ApiError(400, str(error), error.param)
        elif isinstance(error, HTTPException):
            headers = dict(error.headers or {})
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        elif not isinstance(error, ApiError):  # Starlette raises it again afterwards, so it is logged
            error = ApiError(500, "The server failed on this request. Its log has the cause.")
        if error.status in (429, 503):
            headers["Retry-After"] = "1"
        # With ASCII escapes, since a message may quote text that UTF-8 cannot encode.
        return Response(json.dumps(error.body()), error.status, headers, "application/json")

    for kind in (ApiError, RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)

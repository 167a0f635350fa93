"""Errors in OpenAI's shape."""

from typing import Any, Literal

from typing_extensions import TypedDict

from deployments.ingress.errors import ApiError


class Problem(TypedDict):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class OpenAiError(TypedDict):
    error: Problem


def in_openai_terms(error: ApiError) -> tuple[int, dict[str, Any]]:
    kind = (
        "server_error" if error.status >= 500 else {429: "rate_limit_error"}.get(error.status, "invalid_request_error")
    )
    return error.status, {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

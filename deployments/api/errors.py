"""Turning an error into a response, in the shape that the route's clients expect."""

import json
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from deployments.api.anthropic.errors import in_anthropic_terms, is_anthropic_path
from deployments.api.openai.errors import in_openai_terms
from deployments.api.tgi.errors import TGI_PATHS, in_tgi_terms
from deployments.ingress.errors import ApiError, as_api_error


def error_response(error: ApiError, path: str, headers: Mapping[str, str] | None = None) -> Response:
    dialect = in_anthropic_terms if is_anthropic_path(path) else in_tgi_terms if path in TGI_PATHS else in_openai_terms
    status, body = dialect(error)
    # The JSON has ASCII escapes, since a message may quote text that UTF-8 cannot encode.
    return Response(json.dumps(body), status, headers or error.headers(), "application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    """Starlette raises an unexpected error again afterwards, so it is logged."""
    scope = request.scope
    path = getattr(scope.get("route"), "path", None) or scope["path"].removeprefix(scope.get("root_path", ""))
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        headers = {name: "GET, HEAD" if value == "GET" else value for name, value in (error.headers or {}).items()}
        return error_response(refusal, path, headers)
    return error_response(as_api_error(error), path)

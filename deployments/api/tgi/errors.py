"""Errors in TGI's shape. Its clients choose an exception by `error_type`."""

from typing import Any

from deployments.ingress.errors import ApiError

TGI_PATHS = frozenset("/ /generate /generate_stream /invocations /tokenize /chat_tokenize /info /ping".split())

_STATUSES = {400: 422, 500: 424}  # where TGI's differ from OpenAI's
_TYPES = {401: "unauthorized", 424: "generation", 429: "overloaded", 503: "healthcheck"}
_OPENINGS = {422: "Input validation error: ", 424: "Request failed during generation: "}


def in_tgi_terms(error: ApiError) -> tuple[int, dict[str, Any]]:
    status = _STATUSES.get(error.status, error.status)
    return status, {"error": _OPENINGS.get(status, "") + str(error), "error_type": _TYPES.get(status, "validation")}

"""Errors in Anthropic's shape, which has only a message to say which field is at fault."""

import re
from typing import Any, Literal

from typing_extensions import TypedDict

from deployments.ingress.errors import ApiError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# The engine names fields as OpenAI's format does.
_FIELDS = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "thinking_token_budget": "thinking.budget_tokens",
}
_TOOL_FIELDS = {"].function.name": "].name", "].function.parameters": "].input_schema"}
# Agents read the numbers from Anthropic's wording, to decide how much to compact or how long an answer to ask for.
_OVERFLOWS = {
    r"has (\d+) tokens, images included, but the limit is (\d+)": "prompt is too long: {} tokens > {} maximum",
    r"(\d+) tokens and max_tokens of (\d+) make \d+, but the limit is (\d+)": (
        "input length and `max_tokens` exceed context limit: {} + {} > {}, "
        "decrease input length or `max_tokens` and try again"
    ),
}


class AnthropicProblem(TypedDict):
    type: Literal[
        "invalid_request_error",
        "authentication_error",
        "not_found_error",
        "timeout_error",
        "rate_limit_error",
        "overloaded_error",
        "api_error",
    ]
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicProblem


def is_anthropic_path(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def in_anthropic_terms(error: ApiError) -> tuple[int, dict[str, Any]]:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = _overflow(str(error)) if error.code == "context_length_exceeded" else _placed(str(error), error.param)
    return error.status, {"type": "error", "error": {"type": kind, "message": message}}


def _overflow(message: str) -> str:
    """Only the sentence that names the limit is kept, since clients also act on the others' wording."""
    detail = message.rpartition(". ")[2]
    for ours, theirs in _OVERFLOWS.items():
        if numbers := re.search(ours, detail):
            return f"{theirs.format(*numbers.groups())}. {detail}"
    return f"prompt is too long. {detail}"  # it was refused before all of it was counted


def _placed(message: str, param: str | None) -> str:
    if not param:
        return message
    place = _FIELDS.get(param, param)
    for theirs, ours in _TOOL_FIELDS.items():
        place = place.replace(theirs, ours)
    return message.replace(param, place, 1) if param in message else f"{place}: {message}"

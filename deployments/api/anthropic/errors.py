"""Errors in Anthropic's shape, which has only a message to say which field is at fault."""

from typing import Any, Literal

from typing_extensions import TypedDict

from deployments.ingress.errors import ApiError
from engine.errors import ContextOverflow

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
    message = _overflow(error.overflow) if error.overflow else _placed(str(error), error.param)
    return error.status, {"type": "error", "error": {"type": kind, "message": message}}


def _overflow(error: ContextOverflow) -> str:
    """Agents read the numbers from Anthropic's wording, to decide how much to compact or how much to ask for."""
    if not error.counts:
        return f"prompt is too long. {error.problem}"
    prompt, answer, limit = error.counts
    if answer is None:
        return f"prompt is too long: {prompt} tokens > {limit} maximum. {error.problem}"
    return (
        f"input length and `max_tokens` exceed context limit: {prompt} + {answer} > {limit}, "
        f"decrease input length or `max_tokens` and try again. {error.problem}"
    )


def _placed(message: str, param: str | None) -> str:
    if not param:
        return message
    place = _FIELDS.get(param, param)
    for theirs, ours in _TOOL_FIELDS.items():
        place = place.replace(theirs, ours)
    return message.replace(param, place, 1) if param in message else f"{place}: {message}"

"""The engine names a request's fields as a chat completion does. Here they get this format's names."""

import re

from deployments.ingress.errors import ApiError, as_api_error

_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
_TOOL = re.compile(r"\b(tools\[\d+\])\.function\b")


def renamed(cause: Exception) -> ApiError:
    error = as_api_error(cause)
    message, param = _TOOL.sub(r"\1", str(error)), error.param and _TOOL.sub(r"\1", error.param)
    if param in _NAMES:
        if param != "messages" or message.startswith(param):  # elsewhere in a sentence, it is the plain word
            message = message.replace(param, _NAMES[param], 1)
        param = _NAMES[param]
    return ApiError(error.status, message, param, error.code, error.retry)

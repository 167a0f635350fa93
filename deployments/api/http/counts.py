"""The limits on how many things a body holds, checked on its JSON before any object is built from it."""

from typing import Any

from deployments.settings.definition import Settings, flag_name
from engine.errors import RequestError


def check_counts(body: Any, settings: Settings) -> None:
    """Whatever has the wrong type counts as nothing here, and is refused when the body is validated."""

    def check(count: int, what: str, setting: str, param: str) -> None:
        if count > (most := getattr(settings, setting)):
            raise RequestError(f"The request has {count} {what}; the limit is {most} ({flag_name(setting)}).", param)

    messages = _listed(body, "messages")
    check(len(messages), "messages", "max_messages", "messages")
    parts = sum(_blocks(message) + len(_listed(message, "tool_calls")) for message in messages)
    check(parts + len(_listed(body, "system")), "content parts and tool calls", "max_content_parts", "messages")

    # The items of /v1/responses. The inputs of an embedding have neither of these fields, and a limit of their own.
    items = [item for item in _listed(body, "input") if isinstance(item, dict) and ("type" in item or "role" in item)]
    within_turns = sum(item.get("type") in ("function_call", "reasoning") for item in items)
    check(len(items) - within_turns, "messages", "max_messages", "input")
    parts = sum(len(_listed(item, name)) for item in items for name in ("content", "output", "summary"))
    check(parts + within_turns, "content parts and tool calls", "max_content_parts", "input")

    check(len(_listed(body, "tools")), "tools", "max_tools", "tools")
    for path in (("allowed_tools", "tools"), ("tools",)):
        check(len(_listed(body, "tool_choice", *path)), "allowed tools", "max_tools", "tool_choice")


def _blocks(message: Any) -> int:
    """Anthropic's `tool_result` is a part that holds more parts, and so is a `document`, which may be one of those."""
    parts = _listed(message, "content")
    parts = parts + [inner for part in parts for inner in _listed(part, "content")]
    return sum(1 + len(_listed(part, "source", "content")) for part in parts)


def _listed(value: Any, *path: str) -> list[Any]:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, list) else []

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
    parts = sum(len(_listed(message, "content")) + len(_listed(message, "tool_calls")) for message in messages)
    check(parts, "content parts and tool calls", "max_content_parts", "messages")
    check(len(_listed(body, "tools")), "tools", "max_tools", "tools")
    check(len(_listed(body, "tool_choice", "allowed_tools", "tools")), "allowed tools", "max_tools", "tool_choice")


def _listed(value: Any, *path: str) -> list[Any]:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, list) else []

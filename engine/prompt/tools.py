"""Writing tools, calls and results into plain messages, laid out as Qwen2.5's template does.

The checkpoint's own template is never given the tools, because Qwen2-VL's would leave them out.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from engine.errors import RequestError
from engine.prompt.chat import Chat, Message, Tool
from engine.prompt.template import verbatim
from engine.tags import BEFORE_ARGUMENTS, BEFORE_NAME, CALL_BEGINS, CALL_ENDS
from engine.types import ToolCall

_BEFORE_TOOLS = """# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>"""
_AFTER_TOOLS = """</tools>

For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>"""


def plain_messages(chat: Chat, default_system: str) -> list[Message]:
    """The chat's messages with no role but system, user and assistant, and with nothing but parts and reasoning."""
    messages: list[Message] = []
    calls: Sequence[ToolCall] = ()
    for are_results, group in groupby(chat.messages, key=lambda message: message.role == "tool"):
        run = list(group)
        written = list(map(_with_calls, run))
        messages += [_as_user_message(written, calls)] if are_results else written
        calls = run[-1].tool_calls
    return _with_tools(messages, chat, default_system) if chat.callable_tools else messages


def _with_tools(messages: list[Message], chat: Chat, default_system: str) -> list[Message]:
    """The tools are described at the end of the system message."""
    system, *rest = messages if messages[0].role == "system" else [Message("system", [default_system]), *messages]
    section = "\n".join([_BEFORE_TOOLS, *map(_signature, chat.tools), _AFTER_TOOLS])
    added = "".join(f"\n\n{text}" for text in (chat.tool_prompt, section) if text)
    return [system._replace(parts=[*system.parts, added if any(system.parts) else added[2:]]), *rest]


def _with_calls(message: Message) -> Message:
    if message.role == "developer":
        message = message._replace(role="system")
    if not message.tool_calls:
        return message
    if message.role != "assistant":
        raise RequestError(
            f"{message.where} has tool_calls, but is not the assistant's.", f"{message.where}.tool_calls"
        )
    calls = (
        f"{CALL_BEGINS}{BEFORE_NAME}{c.name}{BEFORE_ARGUMENTS}{_arguments(c)}{CALL_ENDS}" for c in message.tool_calls
    )
    written = verbatim("\n".join(calls))
    return message._replace(parts=[*message.parts, "\n", written] if any(message.parts) else [written], tool_calls=())


def _as_user_message(results: list[Message], calls: Sequence[ToolCall]) -> Message:
    """Tools finish in any order, but the model pairs results with calls by their order alone."""
    places = {call.id: place for place, call in enumerate(calls)}
    results = sorted(results, key=lambda result: places.get(result.tool_call_id, len(places)))
    parts = [part for result in results for part in ("\n", "<tool_response>\n", *result.parts, "\n</tool_response>")]
    return Message("user", parts[1:], where=results[0].where)


def _signature(tool: Tool) -> str:
    given = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return _json({"type": "function", "function": {k: v for k, v in given.items() if v is not None}}, "tools")


def _arguments(call: ToolCall) -> str:
    arguments = call.arguments or {}
    if not isinstance(arguments, str):
        return _json(arguments, "messages")
    with suppress(ValueError, RecursionError):
        return _json(json.loads(arguments), "messages")
    return arguments  # a call that was cut short is shown as it was


def _json(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise RequestError(f"{where} holds JSON that nests too deeply.", where) from None

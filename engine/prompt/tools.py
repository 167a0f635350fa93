"""Putting tools, calls and results into the messages that the chat template gets.

A template that writes calls in the XML notation is given them as they are. Any other gets plain messages, laid out as
Qwen2.5's template does, because Qwen2-VL's would leave the tools out.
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
    if not chat.callable_tools:
        return messages
    section = "\n".join([_BEFORE_TOOLS, *(_json(_signature(tool), "tools") for tool in chat.tools), _AFTER_TOOLS])
    return _added_to_system(messages, default_system, chat.tool_prompt, section)


def messages_with_calls(chat: Chat) -> list[Message]:
    """The chat's messages for a template that writes tools itself. Each call's arguments are a mapping."""
    messages: list[Message] = []
    for are_results, group in groupby(map(_checked, chat.messages), key=lambda message: message.role == "tool"):
        if not are_results:
            messages += [m._replace(tool_calls=list(map(_with_mapping, m.tool_calls))) for m in group]
        elif messages:
            messages += _in_order_of_calls(list(group), messages[-1].tool_calls)
        else:  # Qwen's templates open no turn for a result that comes first
            messages.append(_as_user_message(list(group), ()))
    return _added_to_system(messages, "", chat.tool_prompt) if chat.callable_tools and chat.tool_prompt else messages


def tool_definitions(chat: Chat) -> list[dict[str, Any]]:
    """The tools for a template that writes them itself."""
    return [tool.definition or _signature(tool) for tool in chat.tools] if chat.callable_tools else []


def _added_to_system(messages: list[Message], default_system: str, *texts: str) -> list[Message]:
    system, *rest = messages if messages[0].role == "system" else [Message("system", [default_system]), *messages]
    added = "".join(f"\n\n{text}" for text in texts if text)
    return [system._replace(parts=[*system.parts, added if any(system.parts) else added[2:]]), *rest]


def _checked(message: Message) -> Message:
    if message.tool_calls and message.role != "assistant":
        raise RequestError(
            f"{message.where} has tool_calls, but is not the assistant's.", f"{message.where}.tool_calls"
        )
    return message._replace(role="system") if message.role == "developer" else message


def _with_mapping(call: ToolCall) -> ToolCall:
    """Arguments that are not an object, as those of a call that was cut short, are shown as one argument."""
    arguments = call.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return call._replace(arguments=arguments if isinstance(arguments, dict) else {"arguments": call.arguments})


def _with_calls(message: Message) -> Message:
    if not (message := _checked(message)).tool_calls:
        return message
    calls = (
        f"{CALL_BEGINS}{BEFORE_NAME}{c.name}{BEFORE_ARGUMENTS}{_arguments(c)}{CALL_ENDS}" for c in message.tool_calls
    )
    written = verbatim("\n".join(calls))
    return message._replace(parts=[*message.parts, "\n", written] if any(message.parts) else [written], tool_calls=())


def _in_order_of_calls(results: list[Message], calls: Sequence[ToolCall]) -> list[Message]:
    """Tools finish in any order, but the model pairs results with calls by their order alone."""
    places = {call.id: place for place, call in enumerate(calls)}
    return sorted(results, key=lambda result: places.get(result.tool_call_id, len(places)))


def _as_user_message(results: list[Message], calls: Sequence[ToolCall]) -> Message:
    results = _in_order_of_calls(results, calls)
    parts = [part for result in results for part in ("\n", "<tool_response>\n", *result.parts, "\n</tool_response>")]
    return Message("user", parts[1:], where=results[0].where)


def _signature(tool: Tool) -> dict[str, Any]:
    given = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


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

"""Tools, calls and results as plain turns, laid out as Qwen2.5's template does. Qwen2-VL's leaves them out."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from deployments.api.openai.fields.content import Placed, Turn
from deployments.api.openai.fields.tools import Tool, ToolCall
from engine.errors import RequestError
from engine.prompt.template import verbatim

# A call is OPEN, BEFORE_NAME, its name, BEFORE_ARGUMENTS, its arguments and CLOSE.
OPEN, BEFORE_NAME, BEFORE_ARGUMENTS, CLOSE = "<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>"

_BEFORE_TOOLS = """# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>"""
_AFTER_TOOLS = """</tools>

For each function call, return a json object with function name and arguments within <tool_call></tool_call> XML tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>"""


def with_tools(turns: Sequence[Turn], tools: Sequence[Tool], preamble: str, default_system: str) -> list[Turn]:
    """Describes the tools at the end of the system turn."""
    system, *rest = turns if turns[0].role == "system" else [Turn("system", [default_system]), *turns]
    signatures = [_json({"type": tool.type, "function": _signature(tool)}, "tools") for tool in tools]
    section = "\n".join([_BEFORE_TOOLS, *signatures, _AFTER_TOOLS])
    added = "".join(f"\n\n{text}" for text in (preamble, section) if text)
    return [system._replace(parts=[*system.parts, added if any(system.parts) else added[2:]]), *rest]


def with_calls(parts: Sequence[str | Placed], calls: Sequence[ToolCall]) -> list[str | Placed]:
    written = "\n".join(f"{OPEN}{BEFORE_NAME}{c.function.name}{BEFORE_ARGUMENTS}{_arguments(c)}{CLOSE}" for c in calls)
    return [*parts, "\n", verbatim(written)] if any(parts) else [verbatim(written)]


def results_as_user_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Each run of turns with the role `tool` becomes one turn of the user's."""
    plain: list[Turn] = []
    for are_results, run in groupby(turns, key=lambda turn: turn.role == "tool"):
        if are_results:
            results = list(run)
            parts = [
                part for turn in results for part in ("\n", "<tool_response>\n", *turn.parts, "\n</tool_response>")
            ]
            plain.append(Turn("user", parts[1:], where=results[0].where))
        else:
            plain += run
    return plain


def _signature(tool: Tool) -> dict[str, Any]:
    return {name: value for name, value in tool.function if value is not None and name != "strict"}


def _arguments(call: ToolCall) -> str:
    arguments = call.function.arguments or {}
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

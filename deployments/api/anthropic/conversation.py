"""From a request's system text and messages to the messages of a `Chat`."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from deployments.api.anthropic.blocks import (
    Block,
    ShownBlock,
    TextBlockParam,
    ThinkingBlockParam,
    ToolResultBlockParam,
    ToolUseBlockParam,
    text_or_list,
)
from deployments.api.http.body import ApiObject
from engine.errors import RequestError
from engine.prompt.chat import Message, Part
from engine.types import ToolCall

# Claude Code begins its system text with this line, which is meant for the server. It differs from one request to the
# next, so in the prompt it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_ROLE_OF_BLOCK = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}


class MessageParam(ApiObject):
    role: Literal["user", "assistant", "system"]
    """Who speaks."""
    content: Annotated[list[Block], Field(fail_fast=True), text_or_list(Block)]
    """Text, or a list of blocks."""


def chat_messages(system: Sequence[TextBlockParam], messages: Sequence[MessageParam]) -> list[Message]:
    text = "".join(_BILLING_LINE.sub("", block.text) for block in system)
    result = [Message("system", [text], where="system")] if text else []
    # Some clients give each of an answer's calls a message of its own, but results are paired with one turn's calls.
    for _, turn in groupby(enumerate(messages), key=lambda each: each[1].role == "assistant" or str(each[0])):
        result += _turn([(f"messages[{index}]", message) for index, message in turn])
    return result


def _turn(messages: list[tuple[str, MessageParam]]) -> Iterator[Message]:
    """Each tool result is a message of its own, and comes before whatever else the user says."""
    role, has_results = messages[0][1].role, False
    parts: list[Part] = []
    thoughts, calls = [], []
    for place, message in messages:
        for index, block in enumerate(message.content):
            where = f"{place}.content[{index}]"
            if (needed := _ROLE_OF_BLOCK.get(block.type, role)) != role:
                raise RequestError(f"{where} is a {block.type} block, which only the {needed} can send.", where)
            if isinstance(block, ShownBlock):
                parts += block.as_parts(where)
            elif isinstance(block, ThinkingBlockParam):
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUseBlockParam):
                calls.append(ToolCall(block.name, block.input, block.id))
            elif isinstance(block, ToolResultBlockParam):
                has_results = True
                yield Message("tool", block.as_parts(where), tool_call_id=block.tool_use_id, where=where)
    if any(parts) or not has_results:
        reasoning = "\n\n".join(filter(None, thoughts)) if thoughts else None
        yield Message(role, parts, reasoning, calls, where=messages[0][0])

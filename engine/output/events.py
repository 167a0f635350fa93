"""What an answer is made of as it arrives, in terms that belong to no wire format.

Each token gives its `Output`, and then the events that became final with it. An answer's last event is `Finish`.
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from engine.types import Output, ToolCall


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    position: int  # among the answer's calls
    id: str
    name: str


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


@dataclass(slots=True)
class ToolCallArguments:
    position: int
    text: str  # the next piece of a JSON object


class Usage(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int  # of the prompt
    reasoning_tokens: int = 0  # of the output: those before the tag that closes the reasoning


@dataclass(slots=True)
class Finish:
    # Only "stop" and "tool_calls" promise a valid form.
    reason: Literal["stop", "length", "tool_calls", "repetition", "error"]
    usage: Usage
    stop_string: str | None = None  # the one that ended the answer, even if the reason is not "stop"
    stop_token_id: int | None = None  # the same for one of the caller's `stop_token_ids`
    retries: int = 0  # how many times the answer went back to the start of a loop
    discarded_tokens: int = 0  # those that it then took back, which `usage` does not count


Event = Output | Text | Reasoning | ToolCallStart | ToolCallArguments | Finish


class Answer(NamedTuple):
    """A whole answer."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    outputs: list[Output]
    finish: Finish


def collect(events: Iterable[Event]) -> Answer:
    text, reasoning, outputs = [], [], []
    calls: list[tuple[ToolCallStart, list[str]]] = []
    for event in events:
        match event:
            case Output():
                outputs.append(event)
            case Text():
                text.append(event.text)
            case Reasoning():
                reasoning.append(event.text)
            case ToolCallStart():
                calls.append((event, []))
            case ToolCallArguments():
                calls[event.position][1].append(event.text)
            case Finish():
                tool_calls = [ToolCall(start.name, "".join(pieces), start.id) for start, pieces in calls]
                return Answer("".join(text), "".join(reasoning), tool_calls, outputs, event)
    raise ValueError("The answer has not finished.")

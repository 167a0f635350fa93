"""From an exchange's answer or events to a message."""

import json
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from pydantic_core import from_json

from deployments.api.anthropic.signature import signature_holding
from deployments.api.http.body import Json
from deployments.api.http.boxes import BoxLister
from deployments.api.http.repetition import repairs
from deployments.api.http.streaming import sse
from deployments.ingress.errors import ApiError
from deployments.ingress.exchange import Events
from deployments.ingress.prepare import Prepared
from engine.output.events import Answer, Event, Finish, Reasoning, Text, ToolCallArguments, ToolCallStart, Usage
from engine.types import Output


class MessageResponse:
    def __init__(
        self, message_id: str, model: str, prepared: Prepared, boxes: BoxLister, omit_thinking: bool, cache_only: bool
    ) -> None:
        """With `cache_only`, the one token that the engine generates is left out."""
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._prepared, self._boxes, self._prompt_tokens = prepared, boxes, len(prepared.request.token_ids)
        self._omit_thinking, self._cache_only = omit_thinking, cache_only
        self._started = False
        self._index, self._open = -1, ""  # the stream's last block, and its type while it is open
        self._hidden: list[str] = []

    def whole(self, answer: Answer) -> Json:
        content: list[Json] = []
        if answer.reasoning:
            shown, hidden = ("", answer.reasoning) if self._omit_thinking else (answer.reasoning, "")
            content.append({"type": "thinking", "thinking": shown, "signature": signature_holding(hidden)})
        if answer.text:
            content.append({"type": "text", "text": answer.text})
        for call in answer.tool_calls:
            arguments = _input(call.arguments, complete=answer.finish.reason == "tool_calls")
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        stop, usage = self._ending(answer.finish)
        message = self._message({"content": [] if self._cache_only else content} | stop | {"usage": usage})
        return message | self._boxes.of(answer) | dict(repairs(answer.finish))

    async def events(self, batches: AsyncIterator[Events]) -> AsyncIterator[str]:
        async for _, events in self._boxes.watching(batches):
            yield "".join(sse(each, each["type"]) for event in events for each in self._translated(event))

    def _message(self, members: Json) -> Json:
        return self._head | members | ({"media": self._prepared.media} if self._prepared.media else {})

    def _translated(self, event: Event) -> Iterator[Json]:
        match event:
            case Output() if not self._started:  # only the first token says how much of the prompt was cached
                self._started = True
                usage = _usage(Usage(self._prompt_tokens, 0, event.cached_tokens))
                empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
                yield {"type": "message_start", "message": self._message(empty)}
            case Finish():
                yield from self._close()
                stop, usage = self._ending(event)
                yield {"type": "message_delta", "delta": stop | self._boxes.streamed(), "usage": usage}
                yield {"type": "message_stop"}
            case _ if self._cache_only:
                pass
            case Reasoning(text):
                if self._open != "thinking":
                    yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
                if self._omit_thinking:
                    self._hidden.append(text)
                else:
                    yield self._delta("thinking_delta", thinking=text)
            case Text(text):
                if self._open != "text":
                    yield from self._begin({"type": "text", "text": ""})
                yield self._delta("text_delta", text=text)
            case ToolCallStart(_, call_id, name):
                yield from self._begin({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case ToolCallArguments(_, text):
                yield self._delta("input_json_delta", partial_json=text)

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=signature_holding("".join(self._hidden)))
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _ending(self, finish: Finish) -> tuple[Json, Json]:
        """Why the answer stopped, and its usage."""
        if self._cache_only:
            finish = Finish("length", Usage(self._prompt_tokens, 0, finish.usage.cached_tokens))
        sequence = None if finish.reason == "tool_calls" else finish.stop_string
        reason = {"tool_calls": "tool_use", "stop": "end_turn"}.get(finish.reason, "max_tokens")
        stop = {"stop_reason": "stop_sequence" if sequence else reason, "stop_sequence": sequence}
        return stop | ({"finish_reason": finish.reason} if finish.reason == "repetition" else {}), _usage(finish.usage)


def _usage(usage: Usage) -> Json:
    """Anthropic's three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _input(arguments: str, complete: bool) -> Json:
    """Of a call that was cut short, it is the arguments that were finished, as a client reads them from a stream."""
    with suppress(ValueError, RecursionError):
        return _loaded(arguments)
    if complete:
        raise ApiError(500, "The model wrote a call whose input nests too deeply or has too long a number.")
    with suppress(ValueError):
        return _loaded(json.dumps(from_json(arguments, allow_partial=True)))
    return {}


def _loaded(text: str) -> Json:
    """A number that is too large for a float becomes a string, since JSON has no infinity."""
    return json.loads(text, parse_float=lambda n: float(n) if math.isfinite(float(n)) else n, parse_constant=str)

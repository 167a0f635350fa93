"""From an answer's events to a response's output items, and to the stream's events that build them."""

import uuid
from collections.abc import Iterable, Iterator

from deployments.api.http.body import Json
from deployments.api.openai.responses.logprobs import TextLogprobs, without_bytes
from engine.output.events import Event, Finish, Reasoning, Text, ToolCallArguments, ToolCallStart
from engine.types import Output

# For each type of item: what its id begins with, and what its events call its text.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


def status_after(finish: Finish) -> str:
    return "incomplete" if finish.reason in ("length", "repetition") else "completed"


class _OpenItem:
    """An item whose text is still arriving."""

    def __init__(self, kind: str, index: int, **fields: object) -> None:
        prefix, self._text_name = _KINDS[kind]
        self.kind, self._index, self._is_call = kind, index, kind == "function_call"
        self._head: Json = {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, **fields}
        self._place = {"item_id": self._head["id"], "output_index": index}
        self._place |= {} if self._is_call else {"content_index": 0}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    def opening(self) -> Iterator[Json]:
        empty: Json = {"arguments": ""} if self._is_call else {"content": []}
        item = self._head | {"status": "in_progress"} | empty
        yield {"type": "response.output_item.added", "output_index": self._index, "item": item}
        if not self._is_call:
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self._pieces.append(text)
        self._logprobs += logprobs
        return self._event(f"{self._text_name}.delta", delta=text) | self._listed(logprobs)

    def closing(self, item: Json) -> Iterator[Json]:
        if self._is_call:
            yield self._event(f"{self._text_name}.done", arguments=item["arguments"])
        else:
            [part] = item["content"]
            yield self._event(f"{self._text_name}.done", text=part["text"]) | self._listed(self._logprobs)
            yield self._event("content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def item(self, status: str) -> Json:
        written = {"arguments": "".join(self._pieces)} if self._is_call else {"content": [self._part()]}
        return self._head | {"status": status} | written

    def _part(self) -> Json:
        part = {"type": self._text_name, "text": "".join(self._pieces)}
        return part | ({"annotations": [], "logprobs": list(self._logprobs)} if self.kind == "message" else {})

    def _listed(self, logprobs: list[Json]) -> Json:
        return {"logprobs": list(map(without_bytes, logprobs))} if self.kind == "message" else {}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", **self._place, **fields}


class OutputItems:
    """One item is open at a time. A whole response is built in the same way, and its events are dropped."""

    def __init__(self, logprobs: TextLogprobs | None, include_reasoning: bool) -> None:
        self._logprobs, self._include_reasoning = logprobs, include_reasoning
        self._done: list[Json] = []
        self._open: _OpenItem | None = None
        self.finish: Finish | None = None

    @property
    def items(self) -> list[Json]:
        return [*self._done, self._open.item("incomplete")] if self._open else self._done

    def add(self, events: Iterable[Event]) -> list[Json]:
        return [each for event in events for each in self._add(event)]

    def _add(self, event: Event) -> Iterator[Json]:
        match event:
            case Output() if self._logprobs:
                self._logprobs.add(event)
            case Reasoning(text) if self._include_reasoning:
                yield from self._write("reasoning", text, [], summary=[])
            case Text(text):
                yield from self._write(
                    "message", text, self._logprobs.take() if self._logprobs else [], role="assistant"
                )
            case ToolCallStart(_, call_id, name):
                yield from self._begin("function_call", call_id=call_id, name=name)
            case ToolCallArguments(_, text) if text:
                yield from self._write("function_call", text, [])
            case Finish(reason):
                self.finish = event
                if reason == "stop" and (not self._open or self._open.kind == "reasoning"):
                    yield from self._begin("message", role="assistant")  # an empty answer is still an answer
                yield from self._close(status_after(event))

    def _write(self, kind: str, text: str, logprobs: list[Json], **fields: object) -> Iterator[Json]:
        if not self._open or self._open.kind != kind:
            yield from self._begin(kind, **fields)
        assert self._open
        yield self._open.add(text, logprobs)

    def _begin(self, kind: str, **fields: object) -> Iterator[Json]:
        yield from self._close("completed")
        self._open = _OpenItem(kind, len(self._done), **fields)
        yield from self._open.opening()

    def _close(self, status: str) -> Iterator[Json]:
        if closed := self._open:
            self._done.append(closed.item(status))
            self._open = None
            yield from closed.closing(self._done[-1])

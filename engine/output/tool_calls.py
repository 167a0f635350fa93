"""Splitting an answer into content and tool calls in the JSON notation. The grammar has vouched for its form."""

from engine.output.events import Event, Text, ToolCallArguments, ToolCallStart, new_call_id
from engine.tags import BEFORE_ARGUMENTS, BEFORE_NAME, CALL_BEGINS

_OPENING = CALL_BEGINS + BEFORE_NAME  # it has a bare new line, so it cannot be inside a JSON string


class ToolCallParser:
    def __init__(self) -> None:
        self.count = 0  # of the calls that have been named
        self._held = ""
        self._began = False  # after which there is no more content
        self._naming = False
        self._object: _ObjectEnd | None = None  # while in a call's arguments

    @property
    def inside_call(self) -> bool:
        return self._naming or self._object is not None

    def push(self, text: str, last: bool) -> list[Event]:
        """The events that are final once this text is known."""
        self._held += text
        events: list[Event] = []
        while self._held:
            if self._object:
                events.append(self._read_arguments(self._object))
            elif self._naming:
                if BEFORE_ARGUMENTS not in self._held:
                    break
                name, _, self._held = self._held.partition(BEFORE_ARGUMENTS)
                self._naming, self._object = False, _ObjectEnd()
                events.append(ToolCallStart(self.count, new_call_id(), name))
                self.count += 1
            else:
                if content := self._read_text(last):
                    events.append(Text(content))
                if not self._naming:
                    break
        return events

    def _read_text(self, last: bool) -> str:
        text, opening, rest = self._held.partition(_OPENING)
        if opening:
            text = text.removesuffix("\n")  # which the template puts before a call
        elif not last:
            safe = _start_of_possible_opening(text)
            text, rest = text[:safe], text[safe:]
        content = "" if self._began else text
        self._held, self._naming, self._began = rest, bool(opening), self._began or bool(opening)
        return content

    def _read_arguments(self, end: "_ObjectEnd") -> ToolCallArguments:
        length = end.find(self._held)
        if length is not None:
            self._object = None
        piece = self._held[:length]
        self._held = self._held[len(piece) :]
        return ToolCallArguments(self.count - 1, piece)


def _start_of_possible_opening(text: str) -> int:
    starts = range(max(0, len(text) - len(_OPENING)), len(text))
    return next((i for i in starts if _OPENING.startswith(text[i:].removeprefix("\n"))), len(text))


class _ObjectEnd:
    """Finds where a JSON object ends, in the successive pieces of its text."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, piece: str) -> int | None:
        for length, character in enumerate(piece, 1):
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string and character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return length
        return None

"""Splitting an answer into content and tool calls in the XML notation, and turning their arguments into JSON."""

import json
import re
from collections.abc import Callable, Mapping

from engine.output.events import Event, Text, ToolCallArguments, ToolCallStart, new_call_id
from engine.tags import (
    CALL_BEGINS,
    FUNCTION_BEGINS,
    FUNCTION_ENDS,
    NAME_ENDS,
    PARAMETER_BEGINS,
    PARAMETER_ENDS,
    SPELLINGS,
)
from engine.types import ArgumentTypes, ValueType

_OPENING = CALL_BEGINS + FUNCTION_BEGINS  # it has a bare new line, so it cannot be inside a JSON string
_KIND_OF_WORD = {word: kind for kind, words in SPELLINGS.items() for word in words}
_LONGEST_WORD = max(map(len, _KIND_OF_WORD))
_KIND_OF_BRACKET = {"[": "array", "{": "object"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)((?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_UNTYPED = ArgumentTypes({})


class _Tags:
    """The tags of which any one ends a state."""

    def __init__(self, *tags: str) -> None:
        self.pattern = re.compile("|".join(map(re.escape, tags)))
        self._beginnings = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self._longest = max(map(len, tags))

    def start_of_unfinished(self, text: str, start: int) -> int:
        starts = range(max(start, len(text) - self._longest), len(text))
        return next((i for i in starts if text[i:] in self._beginnings), len(text))


_BEFORE_CALL = _Tags(f"\n\n{_OPENING}", f"\n{_OPENING}", _OPENING)  # the template puts those new lines before a call
_AFTER_NAME, _AFTER_VALUE = _Tags(NAME_ENDS), _Tags(PARAMETER_ENDS)
_BETWEEN_ARGUMENTS = _Tags(PARAMETER_BEGINS, FUNCTION_ENDS)


class XmlCallParser:
    """The grammar has already vouched for the answer's form. Each state reads the text up to the tag that ends it."""

    def __init__(self, tools: Mapping[str, ArgumentTypes]) -> None:
        self.count = 0  # of the calls that have been named
        self.inside_call = False
        self._tools, self._types = tools, _UNTYPED
        self._tags = _BEFORE_CALL
        self._read: Callable[[str, str | None], None] = self._read_content
        self._held = ""  # it may be the beginning of a tag
        self._name: list[str] = []  # the pieces of a tool's name or of a key
        self._has_arguments = False
        self._value: _Value | None = None
        self._events: list[Event] = []

    def push(self, text: str, last: bool) -> list[Event]:
        """The events that are final once this text is known."""
        text, start, self._events = self._held + text, 0, []
        while found := self._tags.pattern.search(text, start):
            self._read(text[start : found.start()], found[0])
            # A value's opening tag lends it its new line, so that the closing tag may follow at once.
            start = found.end() - (self._value is not None)
        stop = len(text) if last else self._tags.start_of_unfinished(text, start)
        self._read(text[start:stop], None)
        self._held = text[stop:]
        if last and self._value:
            self._write(self._value.cut_short())
        return self._events

    def _read_content(self, text: str, tag: str | None) -> None:
        if text and not self.count:
            self._events.append(Text(text))
        if tag:
            self.inside_call, self._tags, self._read = True, _AFTER_NAME, self._read_name

    def _read_name(self, text: str, tag: str | None) -> None:
        if (name := self._whole_name(text, tag)) is not None:
            self._events.append(ToolCallStart(self.count, new_call_id(), name))
            self.count += 1
            self._types, self._has_arguments = self._tools.get(name, _UNTYPED), False
            self._tags, self._read = _BETWEEN_ARGUMENTS, self._read_between

    def _read_between(self, _: str, tag: str | None) -> None:
        if tag == PARAMETER_BEGINS:
            self._tags, self._read = _AFTER_NAME, self._read_key
        elif tag:
            self._write("}" if self._has_arguments else "{}")
            self.inside_call, self._tags, self._read = False, _BEFORE_CALL, self._read_content

    def _read_key(self, text: str, tag: str | None) -> None:
        if (key := self._whole_name(text, tag)) is not None:
            self._write(f'{", " if self._has_arguments else "{"}"{_escaped(key)}": ')
            self._has_arguments, self._value = True, _Value(self._types.listed.get(key, self._types.other))
            self._tags, self._read = _AFTER_VALUE, self._read_value

    def _read_value(self, text: str, tag: str | None) -> None:
        assert self._value
        self._write(self._value.push(text) + (self._value.finish() if tag else ""))
        if tag:
            self._value, self._tags, self._read = None, _BETWEEN_ARGUMENTS, self._read_between

    def _whole_name(self, text: str, tag: str | None) -> str | None:
        self._name.append(text)
        if not tag:
            return None
        name, self._name = "".join(self._name), []
        return name

    def _write(self, text: str) -> None:
        if text:
            self._events.append(ToolCallArguments(self.count - 1, text))


class _Value:
    """Turns one value's text, which begins with a new line, into JSON. It holds the text while its type is in doubt."""

    def __init__(self, expected: ValueType) -> None:
        # Only the loosest grammar lets a value miss its type. It is then read as if it had none.
        self._kinds = expected.kinds if "string" in expected.kinds else ValueType().kinds
        self._expected = expected
        self._held: list[str] = []
        self._head = ""  # the first few characters
        self._began = False
        self._streams: str | None = None  # "string" or "json", once that is certain

    def push(self, text: str) -> str:
        if text and not self._began:
            text, self._began = text[1:], True
        if self._streams:
            return _escaped(text) if self._streams == "string" else text
        self._held.append(text)
        self._head = (self._head + text)[: _LONGEST_WORD + 1]
        if self._expected.streams_json and self._head[:1] in _KIND_OF_BRACKET:
            self._streams = "json"
            return "".join(self._held)
        if self._must_be_string():
            self._streams = "string"
            return '"' + _escaped("".join(self._held))
        return ""

    def finish(self) -> str:
        if self._streams:
            return '"' if self._streams == "string" else ""
        text = "".join(self._held)
        if text not in self._expected.texts and _kind_of(text) in self._kinds:
            return _KIND_OF_WORD.get(text, text)
        return f'"{_escaped(text)}"'

    def cut_short(self) -> str:
        """What is still held when the answer ends inside the value."""
        text = "" if self._streams else "".join(self._held)
        return '"' + _escaped(text) if text and "string" in self._expected.kinds else text

    def _must_be_string(self) -> bool:
        head, kinds = self._head, self._kinds
        if not head:
            return False
        if head[0] in "-0123456789":
            return not kinds & {"integer", "fraction"}
        if head[0] in _KIND_OF_BRACKET:
            return _KIND_OF_BRACKET[head[0]] not in kinds
        return not any(word.startswith(head) and kind in kinds for word, kind in _KIND_OF_WORD.items())


def _kind_of(text: str) -> str | None:
    """The kind of value, other than a string, that the text spells."""
    if number := _NUMBER.fullmatch(text):
        return "fraction" if number[1] else "integer"
    if text[:1] not in _KIND_OF_BRACKET:
        return _KIND_OF_WORD.get(text)
    try:
        json.loads(text, parse_int=str, parse_constant=int)  # int refuses NaN and Infinity, which are not JSON
    except (ValueError, RecursionError):
        return None
    return _KIND_OF_BRACKET[text[0]]


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]

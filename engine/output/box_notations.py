"""Finding the boxes and points in a model's text, in each of the notations that these models write.

No pattern here backtracks, and each stops where the next match could begin, so the time is linear in the text's length.
"""

import html
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

MAX_LABEL_LENGTH = 1024  # one label may serve many marks, and the reply repeats it for each

_NUMBER = re.compile(r"-?\d{1,9}(\.\d{1,20})?", re.ASCII)
_BETWEEN_NUMBERS = re.compile(r"[\s,()\[\]]+")
_INNER_LIST = re.compile(r"\[([^\[\]]*+)\]")

_BETWEEN_TOKENS = re.compile(r"<\|(object_ref|ref|box|quad)_start\|>((?:[^<]|<(?!\|))*+)<\|\1_end\|>[\s,]*+")
_TAG = re.compile(r"<([a-z]\w*+)(\s[^<>]*+)>([^<]*+)", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"""(?<=\s)([\w-]++)\s*+=\s*+("[^"]*+"|'[^']*+'|[^\s"'/]++)""")
_COMMENT = re.compile(r"<!-- *+(\w++) *+(\([\d\s,.]*+\)) *+-->")
# Each of these two matches the start of an object, its end, or one member.
_JSON = re.compile(
    r"""(?P<start>\{) | (?P<end>\}) | ["'](?P<key>\w++)["']\s*+:\s*+
    (?P<value> "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' | \[[-\d\s,.\[\]]*+ | [-\d.]++(?=\s*+[,}]) )""",
    re.VERBOSE,
)
_XML_CALL = re.compile(
    r"(?P<start><function=) | (?P<end></function>) | <parameter=(?P<key>\w++)>(?P<value>[^<]*+)</parameter>", re.VERBOSE
)

_PLACE_KEYS = ("bbox_2d", "point_2d", "bbox", "point")
_ACTION_KEYS = ("coordinate", "coordinate2")  # outside an action, these could as well be a place on a map
_LABEL_KEYS = ("label", "text_content", "category", "action", "name")


class Mark(NamedTuple):
    """A point (x, y), a box (two corners) or a quad (four corners), in the model's own units."""

    numbers: tuple[float, ...]
    label: str | None


_Found = tuple[int, str, str | None]  # where it is in the text, the text of its numbers, and its label


def marks_in_text(text: str) -> list[Mark]:
    """The text must still have its special tokens. A mark whose numbers were cut off is left out."""
    in_objects = (found for syntax in (_JSON, _XML_CALL) for found in _in_objects(text, syntax, None))
    return _marks([*_in_tokens(text), *_in_tags(text), *_in_comments(text), *in_objects])


def marks_in_call(name: str, arguments: str) -> list[Mark]:
    return _marks([*_in_tokens(arguments), *_in_objects(arguments, _JSON, name)])


def _marks(found: Iterable[_Found]) -> list[Mark]:
    marks = []
    for _, written, label in sorted(found, key=lambda each: each[0]):
        words = _words(written)
        if len(words) in (2, 4, 8) and all(map(_NUMBER.fullmatch, words)):
            numbers = tuple(float(word) if "." in word else int(word) for word in words)
            marks.append(Mark(numbers, label[:MAX_LABEL_LENGTH] if label else None))
    return marks


def _words(written: str) -> list[str]:
    return list(filter(None, _BETWEEN_NUMBERS.split(written)))


def _in_tokens(text: str) -> list[_Found]:
    """Qwen2-VL puts an `object_ref` before its boxes. MinerU2.5 puts a `ref` after each."""
    found: list[_Found] = []
    label, previous, end = None, "", 0
    for match in _BETWEEN_TOKENS.finditer(text):
        kind, content = match.groups()
        if match.start() > end:  # other text came between
            label, previous = None, ""
        if kind == "object_ref":
            label = content.strip()
        elif kind == "ref":
            if previous == "box":
                found[-1] = (*found[-1][:2], content.strip())
        elif kind == "box" and len(words := _words(content)) > 4 and len(words) % 4 == 0:
            found += [(match.start(), " ".join(words[i : i + 4]), label) for i in range(0, len(words), 4)]
        else:
            found.append((match.start(), content, label))
        previous, end = kind, match.end()
    return found


def _in_tags(text: str) -> Iterator[_Found]:
    """Qwen2.5-VL's `<points x1="…" y1="…">`, and `data-bbox` in QwenVL HTML and Chandra's."""
    previous = None
    for match in _TAG.finditer(text):
        tag = match[1].lower()
        attributes = {name: html.unescape(value.strip("\"'")) for name, value in _ATTRIBUTE.findall(match[2])}
        if tag in ("point", "points"):
            label = html.unescape(match[3]).strip() or attributes.get("alt")
            for name, x in attributes.items():
                if name.startswith("x") and (y := attributes.get(f"y{name[1:]}")):
                    yield match.start(), f"{x} {y}", label
        elif box := attributes.get("data-bbox"):
            if tag != "img" or box != previous:  # a figure's box is written on its div, and again on the img inside
                yield match.start(), box, attributes.get("data-label") or attributes.get("class") or tag
            previous = box


def _in_comments(text: str) -> Iterator[_Found]:
    """QwenVL Markdown's `<!-- Table (x1, y1, x2, y2) -->`."""
    return ((match.start(), match[2], match[1]) for match in _COMMENT.finditer(text))


def _in_objects(text: str, syntax: re.Pattern[str], tool: str | None) -> Iterator[_Found]:
    """Only members are matched, so the objects may be fenced, amid prose, in Python's quotes, or unfinished."""
    open_objects: list[dict[str, re.Match[str]]] = [{}]  # the first is one that a continued message may have opened
    for match in syntax.finditer(text):
        if match["start"]:
            open_objects.append({})
        elif match["end"]:
            yield from _in_object(open_objects.pop(), tool)
            open_objects = open_objects or [{}]
        else:
            if match["key"] in open_objects[-1]:  # the model left out the braces between two objects
                yield from _in_object(open_objects[-1], tool)
                open_objects[-1] = {}
            open_objects[-1][match["key"]] = match
    for members in open_objects:
        yield from _in_object(members, tool)


def _in_object(members: dict[str, re.Match[str]], tool: str | None) -> Iterator[_Found]:
    label = next((_string(members[key]["value"]) for key in _LABEL_KEYS if key in members), tool)
    acts = tool is not None or "action" in members
    for key in _PLACE_KEYS + _ACTION_KEYS * acts:
        if member := members.get(key):
            lists = _INNER_LIST.findall(member["value"])
            if key.startswith("bbox") and all(len(_words(each)) == 2 for each in lists):  # a list of corners
                lists = [" ".join(lists)] if len(lists) > 1 else []
            yield from ((member.start(), each, label) for each in lists)
    if acts and {"x", "y"} <= members.keys() and members.keys().isdisjoint(("width", "w")):
        yield members["x"].start(), f"{members['x']['value']} {members['y']['value']}", label


def _string(value: str) -> str:
    if not value.startswith(('"', "'")):
        return value.strip()
    with suppress(ValueError):
        return json.loads(value, strict=False).encode(errors="replace").decode()  # an escape may be half a character
    return value[1:-1]

"""A schema's keywords for strings, as regular expressions over the bare text that the XML notation writes."""

import re

from engine.prompt.grammar.branches import Branch, SchemaReader
from engine.prompt.grammar.rules import regex_rule

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][48]|[2468]0|[13579][26])00)"
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IN_URI = rf"([\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_IN_PATH = f"({_IN_URI}|[:@/])"
_AUTHORITY = rf"//(({_IN_URI}|:)*@)?{_IN_URI}*(:\d*)?"
_URI_PATH = f"({_AUTHORITY}(/{_IN_PATH}*)?|/?(({_IN_URI}|[:@]){_IN_PATH}*)?)"


def _groups(fewest: int, most: int) -> str:
    """So many groups of an IPv6 address."""
    return f"({_GROUP}(:{_GROUP}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}" if most else ""


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PATH}(\?({_IN_PATH}|\?)*)?(#({_IN_PATH}|\?)*)?",
}
_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)  # an escape, a class or one character
_ANYTHING = "(?s:.*)"


def string_conditions(reader: SchemaReader, branch: Branch) -> list[str]:
    """The expressions, in Lark's form, that a string of this branch must all match."""
    conditions = []
    for part in branch.parts:
        shortest, longest = (reader.keyword(part, name, int) for name in ("minLength", "maxLength"))
        if shortest or longest is not None:
            conditions.append(f"/(?s:.{{{shortest or 0},{'' if longest is None else longest}}})/")
        if pattern := reader.keyword(part, "pattern", str):
            reader.spend(len(pattern) // 16)
            conditions.append(regex_rule(_found_anywhere(pattern)))
        if (name := reader.keyword(part, "format", str)) in _FORMATS:
            conditions.append(regex_rule(_FORMATS[name]))
        elif name is not None:
            reader.skip(f"the format {name!r:.100} is unknown")
    return conditions


def _found_anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string unless it is anchored, but a grammar's matches the whole."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    for pieces in alternatives:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else [_ANYTHING, *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, _ANYTHING]
    return "|".join(map("".join, alternatives))

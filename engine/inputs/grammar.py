"""Grammars in llguidance's Lark form, checked before a shard sees them. llguidance is imported on first use."""

import json
from collections.abc import Iterable
from typing import Any

from engine.errors import RequestError

# Every option is given, so that a schema's own `x-guidance` cannot turn a check off.
_STRICT = {"lenient": False, "coerce_one_of": False}
# A space, or a new line and its indent. Without a bound a model can write whitespace until max_tokens.
_INDENTED = _STRICT | {"whitespace_pattern": r"\x20|\n[\x20\t]{0,24}"}
_ONE_LINE = _STRICT | {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}


def json_rule(schema: dict[str, Any], one_line: bool = False) -> str:
    """A rule's body: the JSON values that `schema` accepts."""
    return "%json " + json.dumps(schema | {"x-guidance": _ONE_LINE if one_line else _INDENTED})


def regex_rule(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dws')}/" if pattern else '""'


def choice_rule(choices: Iterable[str]) -> str:
    return " | ".join(map(literal, choices))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def checked(grammar: str, where: str) -> str:
    """Compiles `grammar` within llguidance's limits. `where` names the field that it came from."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise RequestError(f"{where} cannot be enforced: {messages[0]:.300}", where)
    return grammar

"""The grammar rules for a tool's arguments in the XML notation.

The output parser types each value by `ArgumentTypes` alone. These rules allow only text that it will read as a value
that fits the schema.
"""

import json
from collections.abc import Iterable, Mapping
from json import dumps as quoted
from typing import Any

from engine.errors import RequestError
from engine.prompt.chat import Tool
from engine.prompt.grammar.branches import Branch, SchemaReader, Unenforceable, count_values, kinds_of
from engine.prompt.grammar.rules import json_rule
from engine.prompt.grammar.schema import Schema, parts_of
from engine.prompt.grammar.strings import string_conditions
from engine.tags import (
    FUNCTION_BEGINS,
    FUNCTION_ENDS,
    NAME_ENDS,
    PARAMETER_BEGINS,
    PARAMETER_ENDS,
    SPELLINGS,
    XML_CALL_ENDS,
)
from engine.types import ArgumentTypes, ValueType

_END = quoted(PARAMETER_ENDS)
_LITERALS = " | ".join(quoted(word + PARAMETER_ENDS) for words in SPELLINGS.values() for word in words)
# A string and its closing tag are one terminal, since llguidance's lexer never gives back text that it has taken.
# Only short texts are negated. To rule out an endless one beside a maxLength, llguidance would try every length.
_SHARED_RULES = rf"""
LINE: /[^\n]*/ & ~{quoted(PARAMETER_ENDS.strip())}
BARE: LINE ("\n" LINE)*
ANY_VALUE: BARE {_END} | {quoted(PARAMETER_ENDS[1:])}
ANY_KEY: {quoted(PARAMETER_BEGINS)} /[^\n]*/ {quoted(NAME_ENDS)}
any_json: any_nested {_END} | any_number {_END} | {_LITERALS}
any_nested: {json_rule({"type": ["array", "object"]}, one_line=True)}
any_number: {json_rule({"type": "number"}, one_line=True)}
any_integer: {json_rule({"type": "integer"}, one_line=True)}"""

_TYPE_OF_KIND = {"integer": "integer", "fraction": "number", "array": "array", "object": "object"}
# The strings that do not begin as JSON of each kind does.
_UNLIKE = {
    **dict.fromkeys(("integer", "fraction"), r"((/[^\n]*/ & ~/-?[0-9][0-9.eE+-]*/) /(\n(?s:.*))?/)"),
    "array": r"/([^\[](?s:.*))?/",
    "object": r"/([^{](?s:.*))?/",
}
# These keywords leave every number, array and object of an allowed type valid.
_NARROW_NO_JSON = frozenset(
    "type nullable anyOf allOf $ref $defs definitions title description default examples deprecated $comment "
    "minLength maxLength pattern format".split()
)
_REFUSED = ("not", "if")
_REFUSED_AT_THE_TOP = (
    *_REFUSED,
    *"enum const patternProperties propertyNames minProperties maxProperties unevaluatedProperties".split(),
    *"dependencies dependentRequired dependentSchemas".split(),
)
_MOST_IN_ANY_ORDER = 64  # llguidance keeps this many bits for a rule


class XmlNotation:
    before_name, after_name, after_arguments = FUNCTION_BEGINS, NAME_ENDS, FUNCTION_ENDS + XML_CALL_ENDS
    shared_rules = _SHARED_RULES

    def __init__(self, tools: Mapping[int, Tool], types: Mapping[str, ArgumentTypes]) -> None:
        self._tools, self._types = tools, {index: types[tool.name] for index, tool in tools.items()}

    def any_arguments(self, index: int) -> str:
        """Any keys and values, except that a value which the parser passes on unread must be JSON."""
        if not (streamed := [key for key, value in self._types[index].listed.items() if value.streams_json]):
            return "(ANY_KEY ANY_VALUE)*"
        keys, others = f"NESTED_{index}", f"NOT_NESTED_{index}"
        rules = [f"{keys}: {_any_of_keys(streamed)}", f"{others}: ANY_KEY & ~{keys}"]
        return "\n".join([f"({keys} any_json | {others} ANY_VALUE)*", *rules])

    def arguments(self, index: int, schema: Schema, where: str, lenient: bool) -> str:
        reader = SchemaReader(schema, exact=not lenient)
        try:
            return _ToolRules(f"tool_{index}", reader, self._tools[index].strict).write(self._types[index])
        except (Unenforceable, RecursionError) as error:
            reason = error if isinstance(error, Unenforceable) else "a $ref leads back to itself"
            raise RequestError(f"{where} cannot be enforced: {reason}.", where) from None


class _ToolRules:
    def __init__(self, name: str, reader: SchemaReader, strict: bool) -> None:
        self._name, self._reader, self._strict = name, reader, strict
        self._names: dict[str, str] = {}  # of the rules and terminals, by their bodies

    def write(self, types: ArgumentTypes) -> str:
        """A rule's body, followed by the rules that it names."""
        reader, branch = self._reader, self._only_branch()
        listed, other = reader.properties(branch)
        required = dict.fromkeys(reader.required(branch))
        is_open = not listed or any("additionalProperties" in part for part in branch.parts)
        other_value = self._value(other, types.other) if is_open else None
        if other_value:  # a loosened schema may have lost keys that the parser still has types for
            listed = dict.fromkeys(types.listed, other) | listed
        arguments = {}
        for key, schema in listed.items():
            if "\n" not in key and (value := self._value(schema, types.listed.get(key, types.other))):
                arguments[key] = f"{_any_of_keys([key])} {value}"
            elif key in required:
                raise Unenforceable(f"the required property {key!r:.100} can have no value")
        extra = ""
        if other_value:
            other_key = self._terminal(f"ANY_KEY & ~({_any_of_keys(listed)})") if listed else "ANY_KEY"
            extra = f"{other_key} {other_value}"
        lines = self._in_any_order if 0 < len(arguments) <= _MOST_IN_ANY_ORDER else _in_order
        return "\n".join([lines(arguments, required, extra), *(f"{n}: {body}" for body, n in self._names.items())])

    def _only_branch(self) -> Branch:
        branches = self._reader.branches(self._reader.root)
        if len(branches) != 1:
            raise Unenforceable("this model's calls need one object at the top, and not a choice among several")
        self._check_keywords(branches, _REFUSED_AT_THE_TOP)
        if any(part.get("patternProperties") for part in branches[0].parts):  # skipping it would forbid its keys
            raise Unenforceable("this model's calls cannot have patternProperties at the top")
        return branches[0]

    def _in_any_order(self, arguments: dict[str, str], required: Mapping[str, None], extra: str) -> str:
        """The rule's parameter has a bit for each key that has been written, with the required keys lowest."""
        name, keys = f"{self._name}_rest", sorted(arguments, key=lambda key: key not in required)
        options = [f"{arguments[key]} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, key in enumerate(keys)]
        options += [f"{extra} {name}::_"] if extra else []
        options += [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        return f"{name}::0x0\n{name}::_ : {' | '.join(options)}"

    def _value(self, schema: Schema, read_as: ValueType) -> str | None:
        """The name of the rule for a value with its closing tag, or None if no value fits."""
        branches = self._reader.branches(schema)
        self._check_keywords(branches, _REFUSED)
        kinds = kinds_of(branches) & read_as.kinds
        if self._strict and kinds and kinds != read_as.kinds:
            raise Unenforceable("it is too complex")
        json_kinds = kinds & _TYPE_OF_KIND.keys()
        strings = [b for b in branches if "string" in b.kinds & kinds]
        conditions = [string_conditions(self._reader, branch) for branch in strings]
        narrowed = kinds_of(b for b in branches if any(part.keys() - _NARROW_NO_JSON for part in b.parts)) & json_kinds
        any_string = any(b.texts is None and not each for b, each in zip(strings, conditions, strict=True))
        if any_string and not (self._strict and narrowed):
            return "ANY_VALUE"
        # Where JSON has rules of its own, no string may begin as that JSON does. The lexer would take it for a string.
        reserved = narrowed if any_string else narrowed | (json_kinds - {"integer", "fraction"})
        unlike = sorted({_UNLIKE[kind] for kind in reserved})
        texts = [self._string(branch, each, unlike) for branch, each in zip(strings, conditions, strict=True)]
        texts += [quoted(word) for kind in sorted(kinds & SPELLINGS.keys()) for word in SPELLINGS[kind]]
        options = [self._terminal(f"({' | '.join(texts)}) {_END}")] if texts else []
        if json_kinds:
            options.append(f"{self._json(schema, json_kinds, bool(narrowed))} {_END}")
        return self._rule(" | ".join(options)) if options else None

    def _string(self, branch: Branch, conditions: list[str], unlike: list[str]) -> str:
        if branch.texts is None:
            return f"({' & '.join(['BARE', *conditions, *unlike])})"
        self._reader.spend(sum(map(len, branch.texts)) // 64)
        if any(PARAMETER_ENDS in f"\n{text}\n" for text in branch.texts):
            raise Unenforceable("a listed string holds the tag that would end it")
        listed = f"({' | '.join(map(quoted, sorted(branch.texts)))})"
        return f"({' & '.join([listed, *conditions])})"

    def _json(self, schema: Schema, kinds: Iterable[str], narrowed: bool) -> str:
        types = sorted({_TYPE_OF_KIND[kind] for kind in kinds})
        if not narrowed and types in (["integer"], ["integer", "number"]):
            return f"any_{types[-1]}"
        whole = self._with_its_targets(schema | {"type": types})
        return self._rule(json_rule(whole, one_line=True, lenient=not self._reader.exact))

    def _with_its_targets(self, schema: Schema) -> Schema:
        """A copy that stands alone, because it holds what its references name."""
        targets: dict[str, Any] = {}
        names: dict[str, str] = {}
        pending = [whole := self._copy(schema)]
        while pending:
            for part in parts_of(pending.pop()):
                for keyword in ("$defs", "definitions", "$id"):
                    part.pop(keyword, None)
                if isinstance(reference := part.get("$ref"), str):
                    if reference not in names:
                        names[reference] = name = str(len(names))
                        targets[name] = self._copy(self._reader.target(reference))
                        pending.append(targets[name])
                    part["$ref"] = f"#/$defs/{names[reference]}"
        return whole | {"$defs": targets}

    def _copy(self, schema: Any) -> Any:
        self._reader.spend(count_values(schema))
        return json.loads(json.dumps(schema))  # a part that is used twice becomes two

    def _check_keywords(self, branches: list[Branch], refused: tuple[str, ...]) -> None:
        for keyword in (k for branch in branches for part in branch.parts for k in refused if k in part):
            self._reader.skip(f'"{keyword}" is not supported here')

    def _rule(self, body: str) -> str:
        return self._names.setdefault(body, f"{self._name}_{len(self._names)}")

    def _terminal(self, body: str) -> str:
        return self._names.setdefault(body, f"{self._name.upper()}_{len(self._names)}")


def _in_order(arguments: dict[str, str], required: Mapping[str, None], extra: str) -> str:
    each = [rule if key in required else f"({rule})?" for key, rule in arguments.items()]
    return " ".join([*each, f"({extra})*" if extra else '""'])


def _any_of_keys(keys: Iterable[str]) -> str:
    return " | ".join(quoted(PARAMETER_BEGINS + key + NAME_ENDS) for key in keys)

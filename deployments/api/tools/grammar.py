"""The grammar of an answer that may call tools: once a call begins, it names a tool and fits its schema."""

from json import dumps as quoted
from typing import TYPE_CHECKING

from deployments.api.structured import Constraint, rule_of
from deployments.api.tools.fields import Function, Offer
from deployments.api.tools.prompt import BEFORE_ARGUMENTS, BEFORE_NAME, CLOSE, OPEN
from engine.errors import RequestError
from engine.inputs.grammar import MARKS, compile_rules, json_rule
from engine.inputs.schema import tightened
from engine.inputs.tokenizer import Tokenizer

if TYPE_CHECKING:
    from deployments.api.service import Service

_NAME_NO_PARAMETER = ("type", "title", "description", "$schema")  # a function with only these takes no arguments


def compile_offer(offer: Offer, constraint: Constraint | None, service: "Service") -> str:
    """`constraint` holds for an answer that calls nothing. This blocks, so call it in a thread."""
    if constraint and constraint.kind in ("regex", "choice"):  # its answers could not be told from calls
        raise RequestError(f"{constraint.where} cannot go with tools.", constraint.where)
    if offer.required:
        start = [f"start: {quoted(OPEN)} calls"]
    elif constraint:
        start = [f"start: {quoted(OPEN)} calls | answer", f"answer: {rule_of(constraint, service.settings)}"]
    else:
        start = _free_text(service.tokenizer)

    more = f'("\\n" {quoted(OPEN)} call)*' if offer.parallel else ""
    names = [f"{quoted(BEFORE_NAME + f.name + BEFORE_ARGUMENTS)} arguments_{i}" for i, f in offer.functions.items()]
    rules = [
        *start,
        f'calls: call {more} "\\n"?',
        f"call: ({' | '.join(names)}) {quoted(CLOSE)}",
        *(f"arguments_{i}: {_arguments_rule(function, i)}" for i, function in offer.functions.items()),
    ]
    try:
        return compile_rules("\n".join(rules), "tools")
    except RequestError:  # perhaps the format is to blame
        if constraint and not offer.required:
            compile_rules(f"start: {rule_of(constraint, service.settings)}", constraint.where)
        raise


def _free_text(tokenizer: Tokenizer) -> list[str]:
    """Any text, with Qwen's marks for boxes, until the tag that opens a call."""
    marks = [mark for mark in MARKS if tokenizer.is_special(tokenizer.encode(mark)[0])]
    marked = f"(TEXT? ({' | '.join(marks)}))*" if marks else ""
    return [f"start: {marked} (TEXT? | opening calls)", f"opening[lazy]: TEXT {quoted(OPEN)}", "TEXT: /(?s:.*)/"]


def _arguments_rule(function: Function, index: int) -> str:
    schema, where = function.parameters or {}, f"tools[{index}].function.parameters"
    if schema.get("type", "object") != "object":
        raise RequestError(f"{where} must describe an object.", where)
    if all(value in ({}, []) for keyword, value in schema.items() if keyword not in _NAME_NO_PARAMETER):
        schema = schema | {"additionalProperties": schema.get("additionalProperties", False)}
    return json_rule(tightened(schema | {"type": "object"}, where), one_line=True)

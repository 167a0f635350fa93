"""The grammar of an answer that may call tools: once a call begins, it names a tool and fits its schema."""

from contextlib import suppress
from json import dumps as quoted
from typing import TYPE_CHECKING, NamedTuple

from deployments.api.openai.fields.tools import Offer
from engine.errors import RequestError
from engine.prompt.grammar.arguments import ANY_ARGUMENTS, closest_rules, exact_rule
from engine.prompt.grammar.formats import Constraint, check_size, rule_of
from engine.prompt.grammar.rules import as_grammar, compile_rules, text_until
from engine.prompt.tools import BEFORE_ARGUMENTS, BEFORE_NAME, CLOSE, OPEN

if TYPE_CHECKING:
    from deployments.ingress.service import Service


class Grammars(NamedTuple):
    wanted: str | None = None
    fallback: str | None = None  # with any arguments for the tools that are not strict


def compile_offer(offer: Offer, constraint: Constraint | None, service: "Service") -> Grammars:
    """`constraint` holds for an answer that calls nothing. This blocks, so call it in a thread."""
    if constraint and constraint.kind in ("regex", "choice"):  # its answers could not be told from calls
        raise RequestError(f"{constraint.where} cannot go with tools.", constraint.where)
    settings, functions = service.settings, offer.functions
    check_size([function.parameters for function in functions.values() if function.strict], "tools", settings)
    strict = {index: exact_rule(function, index) for index, function in functions.items() if function.strict}
    frame = _frame(offer, constraint, service)

    def with_arguments(rules: dict[int, str]) -> str:
        return "\n".join([*frame, *(f"arguments_{index}: {rule}" for index, rule in (rules | strict).items())])

    loosest = with_arguments(dict.fromkeys(functions, ANY_ARGUMENTS))
    if others := {index: function for index, function in functions.items() if not function.strict}:
        with suppress(RequestError):
            return Grammars(
                compile_rules(with_arguments(closest_rules(others, settings)), "tools"), as_grammar(loosest)
            )
    try:
        return Grammars(compile_rules(loosest, "tools"))
    except RequestError:  # perhaps the format is to blame
        if constraint and not offer.required:
            compile_rules(f"start: {rule_of(constraint, settings)}", constraint.where)
        raise


def _frame(offer: Offer, constraint: Constraint | None, service: "Service") -> list[str]:
    """Every rule but those for the arguments."""
    if offer.required:
        start = [f"start: {quoted(OPEN)} calls"]
    elif constraint:
        start = [f"start: {quoted(OPEN)} calls | answer", f"answer: {rule_of(constraint, service.settings)}"]
    else:
        start = text_until("start", OPEN, "calls", service.tokenizer, may_end=True)
    more = f'("\\n" {quoted(OPEN)} call)*' if offer.parallel else ""
    names = [f"{quoted(BEFORE_NAME + f.name + BEFORE_ARGUMENTS)} arguments_{i}" for i, f in offer.functions.items()]
    return [*start, f'calls: call {more} "\\n"?', f"call: ({' | '.join(names)}) {quoted(CLOSE)}"]

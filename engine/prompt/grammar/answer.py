"""The grammar of a whole answer: its reasoning, and then its format or its tool calls."""

from contextlib import suppress
from json import dumps as quoted

from engine.errors import RequestError
from engine.prompt.chat import Chat
from engine.prompt.grammar.arguments import JsonNotation, Notation, closest_rules, exact_rule
from engine.prompt.grammar.formats import SchemaLimits, check_size, format_rule
from engine.prompt.grammar.rules import MARKS, as_grammar, compile_rules
from engine.prompt.grammar.xml_arguments import XmlNotation
from engine.tags import CALL_BEGINS, THINKING_ENDS
from engine.tokenizer import Tokenizer
from engine.types import OutputShape


def compile_grammars(
    chat: Chat, shape: OutputShape, tokenizer: Tokenizer, limits: SchemaLimits
) -> tuple[str, str | None]:
    """The grammar, and the fallback that allows any arguments for the tools that are not strict. This blocks."""
    if shape.reasoning:  # it may say anything. An answer of free text may be empty, and so end with the reasoning.
        then = r"/\n\n?/? reply" if chat.has_fixed_form else "reply"
        start = _text_until("start", THINKING_ENDS, then, tokenizer, may_end=not chat.has_fixed_form)
    else:
        start = ["start: reply"]
    if not chat.callable_tools:
        assert chat.format
        return compile_rules("\n".join([*start, f"reply: {format_rule(chat.format, limits)}"]), chat.format.where), None

    tools = chat.callable_tools
    notation: Notation = XmlNotation(tools, shape.xml_tools) if shape.xml_tools else JsonNotation()
    frame = [*start, *_reply_with_calls(chat, notation, tokenizer, limits)]
    check_size([tool.parameters for tool in tools.values() if tool.strict], "tools", limits)
    strict = {index: exact_rule(tool, index, notation) for index, tool in tools.items() if tool.strict}

    def with_arguments(rules: dict[int, str]) -> str:
        named = (f"arguments_{index}: {rule}" for index, rule in (rules | strict).items())
        return "\n".join([*frame, *named]) + notation.shared_rules

    loosest = with_arguments({index: notation.any_arguments(index) for index in tools})
    if others := {index: tool for index, tool in tools.items() if not tool.strict}:
        for outlines in (False, True):  # rules that compile one by one may take too long together
            with suppress(RequestError):
                rules = with_arguments(closest_rules(others, notation, limits, outlines))
                return compile_rules(rules, "tools"), as_grammar(loosest)
    try:
        return compile_rules(loosest, "tools"), None
    except RequestError:  # if the format is to blame, the error should name it
        if chat.format and chat.tool_choice.mode != "required":
            compile_rules(f"start: {format_rule(chat.format, limits)}", chat.format.where)
        raise


def _reply_with_calls(chat: Chat, notation: Notation, tokenizer: Tokenizer, limits: SchemaLimits) -> list[str]:
    """Every rule but those for the arguments. Once a call begins, it must name a tool and be well formed."""
    wanted, begin = chat.format, quoted(CALL_BEGINS)
    if wanted and wanted.kind in ("regex", "choice", "grammar"):  # its answers could not be told from calls
        raise RequestError(f"{wanted.where} cannot go with tools.", wanted.where)
    if chat.tool_choice.mode == "required":
        reply = [f"reply: {begin} calls"]
    elif wanted:
        reply = [f"reply: {begin} calls | formatted", f"formatted: {format_rule(wanted, limits)}"]
    else:
        reply = _text_until("reply", CALL_BEGINS, "calls", tokenizer, may_end=True)
    more = f'("\\n" {begin} call)*' if chat.tool_choice.parallel else ""
    before, after = notation.before_name, notation.after_name
    names = [f"{quoted(before + tool.name + after)} arguments_{i}" for i, tool in chat.callable_tools.items()]
    return [*reply, f'calls: call {more} "\\n"?', f"call: ({' | '.join(names)}) {quoted(notation.after_arguments)}"]


def _text_until(name: str, tag: str, then: str, tokenizer: Tokenizer, may_end: bool) -> list[str]:
    """The rule `name`: any text, with Qwen's marks for boxes, up to the first `tag`, and after that `then`."""
    marks = [mark for mark in MARKS if tokenizer.is_special(tokenizer.encode(mark)[0])]
    text, opening = f"{name.upper()}_TEXT", f"{name}_opening"
    marked = f"({text}? ({' | '.join(marks)}))*" if marks else ""
    return [
        f"{name}: {marked} ({f'{text}? | ' if may_end else ''}{opening} {then})",
        f"{opening}[lazy]: {text} {quoted(tag)}",
        f"{text}: /(?s:.*)/",
    ]

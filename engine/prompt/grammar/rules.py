"""Grammars in llguidance's Lark form, tried before a shard sees them. llguidance is imported on first use."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from engine.errors import RequestError
from engine.prompt.grammar.schema import mixes_keys

# The special tokens that a grammar may name: those with which Qwen points at things in a picture.
MARKS = tuple(f"<|{kind}_{side}|>" for kind in ("object_ref", "box", "quad") for side in ("start", "end"))

_TRIAL_CPU_SECONDS = 0.5
_REMEMBERED_TRIALS = 1024
_verdicts: dict[bytes, tuple[str, ...]] = {}  # by a hash of the grammars, which may be large
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# Otherwise fixed text must come as the tokenizer would split it, which fails for text that the tokenizer normalizes.
_HEADER = '%llguidance {"no_forcing": true}\n'
# A space, or a new line and its indent. Without a bound a model can write whitespace until max_tokens.
_INDENTED = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,24}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}
# By default, a model that begins to write \u00e9 must finish it as a control character.
_ALL_ESCAPES: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
# Where other keys are allowed, llguidance would take "\u0061" for one of them, free of the rules for "a".
_NO_U_ESCAPES: dict[str, Any] = {"json_allowed_escapes": 'nrbtf\\"'}


def json_rule(schema: dict[str, Any], one_line: bool = False, lenient: bool = False) -> str:
    """A rule's body: the JSON that `schema` accepts. Its own `x-guidance`, which could turn checks off, is replaced.

    With `lenient`, llguidance skips the keywords and formats that it lacks, and reads `oneOf` as `anyOf`.
    """
    escapes = _NO_U_ESCAPES if mixes_keys(schema) else _ALL_ESCAPES
    options = escapes | (_ONE_LINE if one_line else _INDENTED) | ({"lenient": True} if lenient else {})
    return "%json " + json.dumps(schema | {"x-guidance": options})


def regex_rule(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dws')}/" if pattern else '""'


def choice_rule(choices: Iterable[str]) -> str:
    """A rule's body, and the terminal that it names: the parser could not follow thousands of alternatives."""
    return "CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))


def grammar_rule(text: str, where: str) -> str:
    """A rule's body: a caller's grammar in Lark or GBNF, whose names are its own. This blocks."""
    if _GBNF_RULE.search(text):
        problem, *converted = _gbnf_as_lark(text)
        if problem:
            raise RequestError(f"{where} cannot be enforced: {problem}.", where)
        text = converted[0]
    return f"%lark {{\n{text}\n}}"


@lru_cache(maxsize=64)
def _gbnf_as_lark(text: str) -> tuple[str, ...]:
    """What is wrong with it, or "" and then the Lark."""
    lines, finished = _run_trial(json.dumps(text).encode())
    return (lines[0][:300], *lines[1:]) if finished else ("it is too complex",)


def as_grammar(rules: str) -> str:
    """For rules that are known to compile."""
    return _HEADER + rules


def compile_rules(rules: str, where: str) -> str:
    """The grammar for `Options.grammar`, from rules that include `start`. `where` names their field. This blocks."""
    if problem := try_rules((rules,))[0]:
        raise RequestError(f"{where} cannot be enforced: {problem}.", where)
    return as_grammar(rules)


def try_rules(each: tuple[str, ...]) -> tuple[str, ...]:
    """What is wrong with each grammar's rules, or "". It stops after one that is too complex. This blocks."""
    key = sha256(request := json.dumps(list(map(as_grammar, each))).encode()).digest()
    if (problems := _verdicts.get(key)) is None:
        problems = _try(request)[: len(each)]
        if len(_verdicts) >= _REMEMBERED_TRIALS:
            _verdicts.clear()
        _verdicts[key] = problems
    return problems


def _try(request: bytes) -> tuple[str, ...]:
    lines, finished = _run_trial(request)
    return (*map(_readable, lines), *([] if finished else ["it is too complex"]))


def _run_trial(request: bytes) -> tuple[list[str], bool]:
    """What the program printed, and whether it got to its end."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("trial.py")), str(_TRIAL_CPU_SECONDS), *MARKS]
    trial = subprocess.run(command, input=request, capture_output=True, timeout=60)
    lines = [json.loads(line) for line in trial.stdout.split(b"\n")[:-1]]
    if -trial.returncode in (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return lines, False
    if trial.returncode:
        raise RuntimeError(f"Trying a grammar ended with status {trial.returncode}: {trial.stderr.decode()[-500:]}")
    return lines, True


def _readable(error: str) -> str:
    """llguidance's message, without its places in the grammar and its quotations of it, which no caller wrote."""
    if error.startswith("NoExtension"):
        return "no answer fits it"
    if in_regex := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"in a regex, {in_regex[1]:.300}"
    first_line = re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    return first_line.partition(". Enable ")[0][:300]

"""Grammars in llguidance's Lark form, tried before a shard sees them. llguidance is imported on first use."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from engine.errors import RequestError
from engine.inputs.schema import mixes_keys

# The special tokens that a grammar may name: those with which Qwen points at things in a picture.
MARKS = tuple(f"<|{kind}_{side}|>" for kind in ("object_ref", "box", "quad") for side in ("start", "end"))

_TRIAL_CPU_SECONDS = 0.5
# Otherwise fixed text must come as the tokenizer would split it, which fails for text that the tokenizer normalizes.
_HEADER = '%llguidance {"no_forcing": true}\n'
# A space, or a new line and its indent. Without a bound a model can write whitespace until max_tokens.
_INDENTED = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,24}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}
# By default, a model that begins to write \u00e9 must finish it as a control character.
_ALL_ESCAPES: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
# Where other keys are allowed, llguidance would take "\u0061" for one of them, free of the rules for "a".
_NO_U_ESCAPES: dict[str, Any] = {"json_allowed_escapes": 'nrbtf\\"'}


def json_rule(schema: dict[str, Any], one_line: bool = False) -> str:
    """A rule's body: the JSON that `schema` accepts. Its own `x-guidance`, which could turn checks off, is replaced."""
    escapes = _NO_U_ESCAPES if mixes_keys(schema) else _ALL_ESCAPES
    return "%json " + json.dumps(schema | {"x-guidance": escapes | (_ONE_LINE if one_line else _INDENTED)})


def regex_rule(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dws')}/" if pattern else '""'


def choice_rule(choices: Iterable[str]) -> str:
    """A rule's body, and the terminal that it names: the parser could not follow thousands of alternatives."""
    return "CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))


def compile_rules(rules: str, where: str) -> str:
    """The grammar for `Options.grammar`, from rules that include `start`. `where` names their field. This blocks."""
    if problem := _problem_of(grammar := _HEADER + rules):
        raise RequestError(f"{where} cannot be enforced: {problem}.", where)
    return grammar


@lru_cache(maxsize=128)
def _problem_of(grammar: str) -> str:
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py")), str(_TRIAL_CPU_SECONDS), *MARKS]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=60)
    if -trial.returncode in (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return "it is too complex"
    if trial.returncode:
        raise RuntimeError(f"Trying a grammar ended with status {trial.returncode}: {trial.stderr.decode()[-500:]}")
    return _readable(trial.stdout.decode())


def _readable(error: str) -> str:
    """llguidance's message, without its places in the grammar and its quotations of it, which no caller wrote."""
    if error.startswith("NoExtension"):
        return "no answer fits it"
    if in_regex := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"in a regex, {in_regex[1]:.300}"
    first_line = re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    return first_line.partition(". Enable ")[0][:300]

"""vLLM's ways of writing a command line, rewritten as the plain flags that argparse reads."""

import argparse
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from deployments.settings.definition import Settings, flag_name
from deployments.settings.vllm_flags import SHORT_FLAGS, VLLM_FLAGS
from engine.checkpoint.overrides import merged

_LONG_FLAGS = {short: flag_name(name) for short, name in SHORT_FLAGS.items()}
_SWITCHES = {flag_name(name) for name, flag in VLLM_FLAGS.items() if flag.takes == "nothing"} | {
    flag_name(name) for name, field in Settings.model_fields.items() if field.annotation is bool
}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "vLLM's flags",
        "Give MODEL first, as to vllm serve, for port 8000 and one shard by default. Each of vLLM's other flags works, "
        "is accepted with a notice, or is refused: see docs/migration.md.",
    )
    forms: dict[str, Any] = {"value": {}, "values": {"nargs": "*"}, "nothing": {"nargs": "?", "const": "true"}}
    for name, flag in VLLM_FLAGS.items():
        shorts = [short for short, long in SHORT_FLAGS.items() if long == name]
        group.add_argument(flag_name(name), *shorts, help=argparse.SUPPRESS, **forms[flag.takes])


def plain_flags(words: Sequence[str], known: Collection[str]) -> list[str]:
    """Rewrites a leading MODEL, underscores, `--no-flag`, `--flag.key value`, and flags that are cut short.

    Only the first word can be the model, since a stray word elsewhere may be a key, which no message may quote.
    """
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    left = iter(words)
    if has_model := bool(words) and not words[0].startswith("-"):
        plain.append(f"--model={next(left)}")
    for word in left:
        typed, equals, value = word.partition("=")
        head, *keys = typed.split(".")
        flag = _LONG_FLAGS.get(head) or (head.replace("_", "-") if head.startswith("--") else "")
        if flag and has_model and flag not in known and len(whole := [f for f in known if f.startswith(flag)]) == 1:
            [flag] = whole
        if not (keys or equals) and (negated := flag.replace("--no-", "--", 1)) != flag and negated in _SWITCHES:
            plain.append(f"{negated}=false")
        elif flag not in known:
            plain.append(word)
        elif not keys:
            plain.append(flag + equals + value)
        elif equals or not (value := next(left, "--")).startswith("--"):
            objects[flag] = merged(objects.get(flag, {}), _nested(keys, value))
        else:
            raise ValueError(f"argument {flag}: expected a value after its key")
    if both := objects.keys() & {word.partition("=")[0] for word in plain}:
        raise ValueError(f"argument {min(both)}: give it either whole or key by key")
    return [*plain, *(f"{flag}={json.dumps(value)}" for flag, value in objects.items())]


def _nested(keys: list[str], text: str) -> dict[str, Any]:
    """A key that ends in + takes a list."""
    value: Any = as_count(text)
    with suppress(ValueError, RecursionError):
        value = text.split(",") if keys[-1].endswith("+") else json.loads(text)
    for key in reversed(keys):
        value = {key.removesuffix("+"): value}
    return value


def as_count(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. Any other value is returned as it is."""
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kmg])|(\d{1,12})([KMG])", str(value).strip()):
        if match[2]:
            return round(float(match[1]) * 1000 ** ("kmg".index(match[2]) + 1))
        return int(match[3]) * 1024 ** ("KMG".index(match[4]) + 1)
    return value

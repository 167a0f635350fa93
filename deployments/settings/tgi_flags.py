"""The flags of TGI's launcher that are not settings here. Each is translated, accepted with a notice, or refused."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from huggingface_hub import constants

from deployments.settings.definition import flag_name
from deployments.settings.types import absolute
from engine.errors import SetupError

_MAX_TOP_TOKENS = 20
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


@dataclass(frozen=True)
class TgiFlag:
    outcome: Literal["works", "notice", "refused"]
    reason: str
    switch: bool = False
    variable: bool = True  # false where other programs use the variable's name


_ONE_QUEUE = "Waiting requests join the batch at every step."
_OWN_RENDEZVOUS = "The shards find each other through Ray."
_NO_WATERMARK = "A request for a watermark is refused."
_NO_TUNNEL = "No tunnel is opened."

TGI_FLAGS = {
    "max_input_length": TgiFlag("works", "The older name of --max-input-tokens."),
    "sharded": TgiFlag("works", "false means --num-shard 1, and true leaves the number to that flag or its default."),
    "huggingface_hub_cache": TgiFlag("works", "Sets HF_HUB_CACHE.", variable=False),  # the Hub's client reads it
    "max_top_n_tokens": TgiFlag("notice", f"The limit is always {_MAX_TOP_TOKENS}, and a higher one is refused."),
    "validation_workers": TgiFlag("notice", "Prompts are prepared on threads. For more, raise --min-ingress-replicas."),
    "waiting_served_ratio": TgiFlag("notice", _ONE_QUEUE),
    "max_waiting_tokens": TgiFlag("notice", _ONE_QUEUE),
    "prometheus_port": TgiFlag("notice", "Metrics are at /metrics on --port.", variable=False),
    "shard_uds_path": TgiFlag("notice", _OWN_RENDEZVOUS),
    "master_addr": TgiFlag("notice", _OWN_RENDEZVOUS, variable=False),
    "master_port": TgiFlag("notice", _OWN_RENDEZVOUS, variable=False),
    "disable_custom_kernels": TgiFlag("notice", "--attention-backend chooses the kernels.", switch=True),
    "disable_grammar_support": TgiFlag("notice", "Grammars stay available, and cost nothing unused.", switch=True),
    "watermark_gamma": TgiFlag("notice", _NO_WATERMARK),
    "watermark_delta": TgiFlag("notice", _NO_WATERMARK),
    "ngrok_authtoken": TgiFlag("notice", _NO_TUNNEL),
    "ngrok_edge": TgiFlag("notice", _NO_TUNNEL),
    "usage_stats": TgiFlag("notice", "This server sends no usage statistics."),
    "env": TgiFlag("notice", "To check a machine, run qwen2vl verify.", switch=True, variable=False),
    "enable_prefill_logprobs": TgiFlag("refused", "A request to /v1 can set prompt_logprobs instead.", switch=True),
    "weights_cache_override": TgiFlag("refused", "Give the checkpoint's folder as --model-id."),
    "tokenizer_config_path": TgiFlag("refused", "The tokenizer and the template are read from the checkpoint."),
    "ngrok": TgiFlag("refused", "Run ngrok's own agent in front of --port.", switch=True),
}


@dataclass
class Translation:
    """`flags` and `environ` are what `load_settings` takes."""

    flags: dict[str, Any]
    environ: dict[str, str]
    notices: list[str] = field(default_factory=list)
    hub_cache: str | None = None


def add_tgi_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "TGI's other flags", "Each works, is accepted with a notice, or is refused: see docs/migration.md."
    )
    for name, flag in TGI_FLAGS.items():
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if flag.switch else {}
        group.add_argument(*(["-e"] if name == "env" else []), flag_name(name), help=argparse.SUPPRESS, **switch)


def translate(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Translation:
    """Names all refused flags in one error. Notices leave values out, since one of the values is a secret."""
    result, refusals = Translation(dict(flags), dict(environ)), []
    for name, flag in TGI_FLAGS.items():
        is_flag = bool(flags.get(name))
        value = flags[name] if is_flag else environ.get(name.upper()) if flag.variable else None
        origin = flag_name(name) if is_flag else f"The environment variable {name.upper()}"
        if not value or (flag.switch and not _boolean(origin, value)):
            continue
        if name == "max_input_length":
            _set(result, "max_input_tokens", value, origin, is_flag)
        elif name == "sharded":
            if not _boolean(origin, value):
                _set(result, "num_shard", "1", origin, is_flag)
        elif name == "huggingface_hub_cache":
            result.hub_cache = absolute(value)
        elif name == "max_top_n_tokens" and not (value.isdecimal() and int(value) <= _MAX_TOP_TOKENS):
            refusals.append(f"{origin} is {value!r}, but must be from 0 to {_MAX_TOP_TOKENS}.")
        elif flag.outcome == "refused":
            refusals.append(f"{origin} cannot be used. {flag.reason}")
        else:
            result.notices.append(f"{origin} has no effect here. {flag.reason}")
    if refusals:
        raise SetupError("\n".join(refusals))
    return result


def use_hub_cache(folder: str) -> None:
    """Sets the cache for child processes, and for this one, whose Hub client has already read the variable."""
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE = folder


def _set(result: Translation, setting: str, value: str, origin: str, is_flag: bool) -> None:
    """A flag is translated to a flag and a variable to a variable, so that the order of precedence holds."""
    source, key = (result.flags, setting) if is_flag else (result.environ, setting.upper())
    if source.get(key) not in (None, "", value):
        other = flag_name(setting) if is_flag else key
        raise SetupError(f"{origin} contradicts {other}, which is {source[key]}. Give only one of them.")
    source[key] = value


def _boolean(origin: str, value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise SetupError(f"{origin} is {value!r}, but must be true or false.")
    return _BOOLEANS[value.lower()]

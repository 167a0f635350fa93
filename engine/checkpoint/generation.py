"""Reads a checkpoint's default sampling parameters and stop tokens."""

from pathlib import Path
from typing import Any

from engine.checkpoint.files import read_json
from engine.checkpoint.spec import GenerationDefaults
from engine.checkpoint.template import read_template
from engine.checkpoint.vocabulary import eos_token_name, token_ids
from engine.errors import SetupError

Config = dict[str, Any]

_END_OF_TURN = "<|im_end|>"
_BANNED = -100.0  # the lowest logit_bias
# The engine implements none of these. Each changes the output of transformers' `generate` unless it has this value.
_UNAPPLIED: Config = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(("top_h", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "watermarking_config")),
}


def read_generation(
    folder: Path, config: Config, vocab_size: int, template: str | None = None
) -> tuple[GenerationDefaults, frozenset[int]]:
    """The defaults, and the tokens that end an answer. `config` is the model's, without its nulls."""
    file, inherited = "generation_config.json", config.get("text_config", {}) | config
    if (folder / file).exists():
        given = {key: value for key, value in read_json(folder / file).items() if value is not None}
    else:
        file, given = "config.json", inherited
    listed = _token_list(given.get("eos_token_id", inherited.get("eos_token_id", [])), "eos_token_id")
    ends = frozenset(token for token in (*listed, *_ends_of_a_turn(folder, template)) if 0 <= token < vocab_size)
    return _defaults(given, file, vocab_size), ends


def _ends_of_a_turn(folder: Path, template: str | None) -> list[int]:
    """A fine-tune learns to emit its template's end-of-turn token, even if its configs list only another one."""
    names = {eos_token_name(folder)}
    if _END_OF_TURN in (template or read_template(folder) or ""):
        names.add(_END_OF_TURN)
    return token_ids(folder, {name for name in names if name})


def _defaults(given: Config, file: str, vocab_size: int) -> GenerationDefaults:
    def number(key: str, default: float) -> Any:
        if isinstance(value := given.get(key, default), bool) or not isinstance(value, int | float) or value < -1:
            raise SetupError(f"In {file}, {key} is {value!r}, but must be a number that is not negative.")
        return value

    stops = given.get("stop_strings", [])
    stops = stops if isinstance(stops, list) else [stops]
    if not all(isinstance(stop, str) for stop in stops):
        raise SetupError(f"In {file}, stop_strings must be a text or a list of texts.")
    bad = given.get("bad_words_ids", [])
    words = [_token_list(word, "bad_words_ids") for word in (bad if isinstance(bad, list) else [bad])]
    banned = {*_token_list(given.get("suppress_tokens", []), "suppress_tokens"), *(w[0] for w in words if len(w) == 1)}
    unapplied = [key for key, neutral in _UNAPPLIED.items() if given.get(key, neutral) not in (neutral, [])]
    return GenerationDefaults(
        temperature=number("temperature", 1.0) if given.get("do_sample") else 0.0,
        top_p=number("top_p", 1.0),
        top_k=int(number("top_k", 50)),
        repetition_penalty=number("repetition_penalty", 1.0),
        min_p=min(max(number("min_p", 0.0), 0.0), 1.0),
        no_repeat_ngram_size=int(number("no_repeat_ngram_size", 0)),
        max_tokens=int(number("max_new_tokens", 0)) or None,
        stop=tuple(filter(None, stops)),
        logit_bias=tuple((token, _BANNED) for token in sorted(banned) if 0 <= token < vocab_size),
        unapplied=(*unapplied, *(["bad_words_ids"] if any(len(word) > 1 for word in words) else [])),
    )


def _token_list(given: Any, key: str) -> list[int]:
    tokens = given if isinstance(given, list) else [given]
    if not all(type(token) is int for token in tokens):
        raise SetupError(f"The checkpoint's {key} has {given!r:.100}, where a token's id or a list of ids belongs.")
    return tokens

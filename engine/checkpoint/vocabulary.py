"""The bytes of each token, read from a checkpoint's files without loading its tokenizer."""

from pathlib import Path
from typing import Any, NamedTuple

from engine.checkpoint.files import read_json
from engine.errors import SetupError

# Text, even where a fine-tune lists them as special tokens: calls and reasoning could not be found without them.
TEXT_TAGS = (b"<tool_call>", b"</tool_call>", b"<think>", b"</think>")

# Byte-level BPE spells a printable byte as itself, and the others as the letters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + i: byte for i, byte in enumerate(_UNPRINTABLE)}


class Vocabulary(NamedTuple):
    tokens: list[bytes]  # by id. Those that only pad the model's vocabulary are empty.
    special_ids: list[int]


def read_vocabulary(folder: Path, size: int) -> Vocabulary:
    """`size` is the width of the model's logits."""
    spellings, added = _spellings_and_added(folder)
    tokens = {token_id: spelled_bytes(spelling) for spelling, token_id in spellings.items()}
    tokens |= {token_id: token["content"].encode() for token_id, token in added.items()}
    special = [i for i, token in added.items() if i < size and token.get("special") and tokens[i] not in TEXT_TAGS]
    return Vocabulary([tokens.get(token_id, b"") for token_id in range(size)], special)


def token_ids(folder: Path, names: set[str]) -> list[int]:
    """Of those tokens that the tokenizer has. The large files are read only if the small one does not list them."""
    ids = {token["content"]: token_id for token_id, token in _listed(folder).items()}
    if names - ids.keys() and any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        spellings, added = _spellings_and_added(folder)
        ids = spellings | {token["content"]: token_id for token_id, token in added.items()}
    return [ids[name] for name in names if name in ids]


def special_token_names(folder: Path) -> dict[str, str]:
    """By their parts, such as `eos_token`. Those without a part are under their own names."""
    given = read_json(folder / "tokenizer_config.json", required=False)
    if "added_tokens_decoder" not in given:  # only then does transformers read the older file, which then wins
        given |= read_json(folder / "special_tokens_map.json", required=False)
    names = {key: name for key, token in given.items() if key.endswith("_token") and (name := _content(token))}
    others = given.get("extra_special_tokens") or given.get("additional_special_tokens") or []
    others = others.values() if isinstance(others, dict) else others
    return {"eos_token": "<|endoftext|>"} | names | {name: name for name in map(_content, others) if name}


def _content(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token if isinstance(token, str) else None


def _listed(folder: Path) -> dict[int, dict[str, Any]]:
    listed = read_json(folder / "tokenizer_config.json", required=False).get("added_tokens_decoder") or {}
    return {int(token_id): token for token_id, token in listed.items()}


def _spellings_and_added(folder: Path) -> tuple[dict[str, int], dict[int, dict[str, Any]]]:
    saved = read_json(folder / "tokenizer.json", required=False)
    try:
        spellings = saved["model"]["vocab"] if saved else read_json(folder / "vocab.json")
    except KeyError as key:
        raise SetupError(f"{folder / 'tokenizer.json'} does not give {key}.") from None
    added = {token["id"]: token for token in saved.get("added_tokens", [])}
    if listed := _listed(folder):
        return spellings, added | listed
    special, older = special_token_names(folder).values(), read_json(folder / "added_tokens.json", required=False)
    return spellings, {i: {"content": name, "special": name in special} for name, i in older.items()} | added


def spelled_bytes(spelling: str) -> bytes:
    return spelling.translate(_BYTE_OF_LETTER).encode("latin-1")

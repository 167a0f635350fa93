"""The bytes of each token, read from a checkpoint's files without loading its tokenizer."""

from pathlib import Path
from typing import NamedTuple

from engine.checkpoint.files import read_json

# Text, even where a fine-tune lists them as special tokens: tool calls could not be found without them.
TOOL_TAGS = (b"<tool_call>", b"</tool_call>")

# Byte-level BPE spells a printable byte as itself, and the others as the letters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + i: byte for i, byte in enumerate(_UNPRINTABLE)}


class Vocabulary(NamedTuple):
    tokens: list[bytes]  # by id. Those that only pad the model's vocabulary are empty.
    special_ids: list[int]


def read_vocabulary(folder: Path, size: int) -> Vocabulary:
    """`size` is the width of the model's logits."""
    saved = read_json(folder / "tokenizer.json", required=False)
    spellings = saved["model"]["vocab"] if saved else read_json(folder / "vocab.json")
    tokens = {token_id: spelled_bytes(spelling) for spelling, token_id in spellings.items()}

    listed = read_json(folder / "tokenizer_config.json", required=False).get("added_tokens_decoder", {})
    added = {token["id"]: token for token in saved.get("added_tokens", [])} | {int(i): t for i, t in listed.items()}
    tokens |= {token_id: token["content"].encode() for token_id, token in added.items()}
    special = [i for i, token in added.items() if i < size and token.get("special") and tokens[i] not in TOOL_TAGS]
    return Vocabulary([tokens.get(token_id, b"") for token_id in range(size)], special)


def spelled_bytes(spelling: str) -> bytes:
    return spelling.translate(_BYTE_OF_LETTER).encode("latin-1")

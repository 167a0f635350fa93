"""The names and ids of a checkpoint's special tokens, read without loading its tokenizer, which takes seconds."""

from pathlib import Path

from engine.checkpoint.files import read_json
from engine.errors import SetupError


def token_ids(folder: Path, names: set[str]) -> list[int]:
    """Of those tokens that the tokenizer has. The large files are read only if the small one does not list them."""
    listed = read_json(folder / "tokenizer_config.json", required=False).get("added_tokens_decoder") or {}
    ids = {token["content"]: int(token_id) for token_id, token in listed.items()}
    if names - ids.keys():
        saved = read_json(folder / "tokenizer.json", required=False)
        try:
            plain = saved["model"]["vocab"] if saved else read_json(folder / "vocab.json", required=False)
        except KeyError as key:
            raise SetupError(f"{folder / 'tokenizer.json'} does not give {key}.") from None
        older = {} if listed else read_json(folder / "added_tokens.json", required=False)
        ids = plain | older | {token["content"]: token["id"] for token in saved.get("added_tokens", [])} | ids
    return [ids[name] for name in names if name in ids]


def eos_token_name(folder: Path) -> str:
    given = read_json(folder / "tokenizer_config.json", required=False)
    if "added_tokens_decoder" not in given:  # only then does transformers read the older file, which then wins
        given |= read_json(folder / "special_tokens_map.json", required=False)
    token = given.get("eos_token")
    return (token.get("content") if isinstance(token, dict) else token) or "<|endoftext|>"

"""A checkpoint's special tokens and its tokenizer's class, read without loading the tokenizer, which takes seconds."""

from pathlib import Path

from engine.checkpoint.files import read_json
from engine.errors import SetupError

_QWEN_CLASSES = ("Qwen2Tokenizer", "Qwen3_5Tokenizer")
# These checkpoints name Qwen2's class, which would part combining marks from their letters. AutoTokenizer overrules it.
_CLASS_OF_MODEL_TYPE = dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "Qwen3_5Tokenizer")


def tokenizer_class(folder: Path) -> str | None:
    """The name of the class that transformers' AutoTokenizer would choose, if it is one of Qwen's."""
    model_type = read_json(folder / "config.json", required=False).get("model_type")
    named = read_json(folder / "tokenizer_config.json", required=False).get("tokenizer_class")
    name = _CLASS_OF_MODEL_TYPE.get(str(model_type), str(named).removesuffix("Fast"))
    return name if name in _QWEN_CLASSES else None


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

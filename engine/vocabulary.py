"""`Vocabulary`: the bytes of each token, for the processes that turn tokens into text and never text into tokens."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import engine.tokenizer
from engine.checkpoint.vocabulary import tokenizer_class
from engine.disk_cache import cache_folder, write_whole
from engine.tokenizer import Tokenizer

_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json"),
)


@dataclass(frozen=True)
class Vocabulary:
    """It answers as `Tokenizer` does. Loading that takes seconds and 200 MB, so its answers are kept on disk."""

    _tokens: list[bytes]
    _special: frozenset[int]

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        path = cache_folder() / f"{_digest(folder)}.vocabulary"
        with suppress(OSError, ValueError, TypeError):
            tokens, special = json.loads(path.read_bytes())
            return cls([token.encode("latin-1") for token in tokens], frozenset(special))
        tokenizer = Tokenizer(folder)
        ids = range(max(tokenizer.backend.get_vocab().values()) + 1)
        tokens, special = list(map(tokenizer.token_bytes, ids)), list(filter(tokenizer.is_special, ids))
        with suppress(OSError):  # with a read-only home, each start loads the tokenizer
            write_whole(path, json.dumps([[token.decode("latin-1") for token in tokens], special]).encode())
        return cls(tokens, frozenset(special))

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def token_bytes(self, token_id: int) -> bytes:
        return self._tokens[token_id] if token_id < len(self._tokens) else b""


def _digest(folder: Path) -> str:
    kind = tokenizer_class(folder)
    paths = [Path(__file__), Path(engine.tokenizer.__file__), *(folder / name for name in _FILES)]
    digest = hashlib.sha256(repr((kind, version("transformers"), version("tokenizers"))).encode())
    for path in paths if kind else [*paths, folder / "config.json"]:  # AutoTokenizer chooses by the config
        with suppress(OSError), path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]

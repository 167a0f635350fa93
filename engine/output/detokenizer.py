"""Turning tokens into text as they arrive."""

import codecs
from typing import Self

from engine.tokenizer import Tokenizer
from engine.types import Sampling
from engine.vocabulary import Vocabulary


class Detokenizer:
    """Holds back an unfinished character, and text that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer | Vocabulary,
        stop: tuple[str, ...] = (),
        skip_special_tokens: bool = True,
        include_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """A stop string that ends within the first `min_tokens` tokens is ordinary text."""
        self._include_stop, self._min_tokens, self._num_tokens = include_stop, min_tokens, 0
        self._tokenizer, self._stop, self._skip_special_tokens = tokenizer, stop, skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stop_string: str | None = None  # the one that was reached

    @classmethod
    def of(cls, tokenizer: Tokenizer | Vocabulary, params: Sampling) -> Self:
        return cls(tokenizer, params.stop, params.skip_special_tokens, params.include_stop, params.min_tokens)

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int) -> str:
        data = self._tokenizer.token_bytes(token_id)
        self._num_tokens += 1
        if not (self._skip_special_tokens and self._tokenizer.is_special(token_id)):
            text = self._utf8.decode(data)
            return self._release(text) if self._stop else text
        # A special token is not shown, but can be named as a stop.
        if data.decode() in self._stop and self._num_tokens > self._min_tokens:
            text, self.stop_string = self.flush(), data.decode()
            return text + self.stop_string if self._include_stop else text
        return ""

    def flush(self) -> str:
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str) -> str:
        text = self._held + new
        places = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stop)
        if self._num_tokens > self._min_tokens and (found := [place for place in places if place[0] >= 0]):
            (end, self.stop_string), self._held = min(found), ""
            return text[:end] + self.stop_string if self._include_stop else text[:end]
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop)), len(text))
        self._held = text[safe:]
        return text[:safe]

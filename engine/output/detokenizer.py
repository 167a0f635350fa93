"""Turning tokens into text as they arrive."""

import codecs

from engine.tokenizer import Tokenizer


class Detokenizer:
    """Holds back an unfinished character, and text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: tuple[str, ...] = (), skip_special_tokens: bool = True) -> None:
        self._tokenizer, self._stop, self._skip_special_tokens = tokenizer, stop, skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stop_string: str | None = None  # the one that was reached

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int) -> str:
        data = self._tokenizer.token_bytes(token_id)
        if not (self._skip_special_tokens and self._tokenizer.is_special(token_id)):
            text = self._utf8.decode(data)
            return self._release(text) if self._stop else text
        if data.decode() in self._stop:  # a special token is not shown, but can be named as a stop
            text, self.stop_string = self.flush(), data.decode()
            return text
        return ""

    def flush(self) -> str:
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [(index, stop) for stop in self._stop if (index := text.find(stop)) >= 0]:
            (end, self.stop_string), self._held = min(found), ""
            return text[:end]
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop)), len(text))
        self._held = text[safe:]
        return text[:safe]

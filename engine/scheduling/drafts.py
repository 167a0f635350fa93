"""N-gram speculative decoding: guess that a sequence's last few tokens go on as they did earlier in it."""

from engine.types import Request

_MATCH_LENGTHS = (4, 3, 2)  # the longest match wins
_FIRST_LENGTH = 2
_LONGEST_PAUSE = 16  # steps


class Drafter:
    """Drafts get longer while they are accepted. After rejections they get shorter, and are tried less often."""

    def __init__(self, request: Request) -> None:
        starts = [0, *(span.end for span in request.spans)]
        ends = [*(span.start for span in request.spans), len(request.token_ids)]
        words = b"".join(request.token_ids[a:b].astype("<u4").tobytes() for a, b in zip(starts, ends, strict=True))
        # The prompt without its images, and then the answer, as a string with one character for each token. Searching
        # it takes microseconds, whereas indexing a long prompt would hold up every stream for a tenth of a second.
        self._text = words.decode("utf-32-le", "surrogatepass")
        self._prompt_length = len(self._text)
        self._length, self._pause, self._next_pause = _FIRST_LENGTH, 0, 0

    def propose(self, output_ids: list[int], most: int) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        self._text += "".join(map(chr, output_ids[len(self._text) - self._prompt_length :]))
        text = self._text
        for n in _MATCH_LENGTHS:
            if (found := text.rfind(text[-n:], 0, -1)) >= 0:  # skip the end, where it matches itself
                start = found + n
                period = len(text) - start  # a draft that reaches the end of the text repeats from `start`
                return [ord(text[start + i % period]) for i in range(min(most, self._length))]
        return []

    def record(self, drafted: int, accepted: int) -> None:
        self._length = 2 * drafted if accepted == drafted else accepted + 1
        if accepted:
            self._next_pause = 0
        else:
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)

"""Guessing a sequence's next tokens from what followed its last few earlier on."""

from engine.types import Request

_MATCH_LENGTHS = (4, 3, 2)  # the longest match wins
_FIRST_LENGTH = 2
_LONGEST_PAUSE = 16  # steps


class Drafter:
    """Drafts grow while they are accepted. While they fail they shrink, and come ever more rarely."""

    def __init__(self, request: Request) -> None:
        starts = [0, *(span.end for span in request.spans)]
        ends = [*(span.start for span in request.spans), len(request.token_ids)]
        self._text: list[int] = []  # the prompt without its images, and then the answer
        for start, end in zip(starts, ends, strict=True):
            self._text += request.token_ids[start:end].tolist()
        self._prompt_length = len(self._text)
        self._follower: dict[tuple[int, ...], int] = {}  # the index after each n-gram's latest occurrence
        self._indexed = 0
        self._length, self._pause, self._next_pause = _FIRST_LENGTH, 0, 0

    def propose(self, output_ids: list[int], most: int) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        text = self._text
        text += output_ids[len(text) - self._prompt_length :]
        self._index()
        for n in _MATCH_LENGTHS:
            if start := self._follower.get(tuple(text[-n:])):
                period = len(text) - start  # a match that runs into the end is a loop
                return [text[start + i % period] for i in range(min(most, self._length))]
        return []

    def record(self, drafted: int, accepted: int) -> None:
        self._length = 2 * drafted if accepted == drafted else accepted + 1
        if accepted:
            self._next_pause = 0
        else:
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)

    def _index(self) -> None:
        """Each token is indexed once. The n-grams at the very end wait, or they would match themselves."""
        text = self._text
        for n in _MATCH_LENGTHS:
            self._follower |= {tuple(text[end - n : end]): end for end in range(max(n, self._indexed), len(text))}
        self._indexed = len(text)

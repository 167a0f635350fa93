"""Notices when an answer ends with the same tokens over and over."""

from array import array
from collections.abc import Iterable
from heapq import heappush, heapreplace

import numpy as np

from engine.types import Loop, LoopRule

_FIRST_BLOCK = 512  # tokens compared at once. Each further block is twice as long, so the work follows the match.


class LoopDetector:
    """Applies a `LoopRule` after every token, without trying every period after every token.

    A token that differs from the one a period earlier rules that period out until enough further tokens have come to
    make a whole loop. So each period sleeps in a heap until then, and the longer it is, the longer it sleeps. The work
    for a token therefore grows only with the logarithm of the longest period.
    """

    def __init__(self, rule: LoopRule, token_ids: Iterable[int] = (), min_tokens: int = 0) -> None:
        """`token_ids` are the start of the answer. No loop is reported while it has fewer than `min_tokens`."""
        self._rule, self._tokens, self._min_tokens = rule, array("i", token_ids), min_tokens
        # The answer's length at which a period could next make a loop, and that period.
        self._sleeping = [(rule.length(rule.min_period), rule.min_period)]
        self._longest = rule.min_period  # of the periods in the heap. The next one joins when this one first wakes.

    def push(self, token_id: int) -> Loop | None:
        """Add a token, and return the loop that the answer now ends with, if there is one."""
        rule, tokens, sleeping = self._rule, self._tokens, self._sleeping
        tokens.append(token_id)
        if (end := len(tokens)) < self._min_tokens:
            return None
        while sleeping[0][0] <= end:
            period = sleeping[0][1]
            length = rule.length(period)
            if (start := self._start(period, earliest=end - length)) == end - length:
                return Loop(self._start(period, earliest=0), period)
            heapreplace(sleeping, (start + length, period))
            if period == self._longest < rule.max_period:
                self._longest += 1
                heappush(sleeping, (rule.length(self._longest), self._longest))
        return None

    def _start(self, period: int, earliest: int) -> int:
        """The first index, from `earliest` on, from which the rest of the answer has this period."""
        tokens, start, size = self._tokens, len(self._tokens) - period, _FIRST_BLOCK
        while start > earliest and tokens[start - 1] == tokens[start - 1 + period]:  # seldom, in ordinary text
            first, size = max(earliest, start - size), 2 * size
            differs = np.not_equal(tokens[first:start], tokens[first + period : start + period])
            start = first + differs.tobytes().rfind(1) + 1
        return start

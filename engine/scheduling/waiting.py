"""The queue of waiting sequences, which hold no pages."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from engine.scheduling.sequence import Sequence
from engine.types import pages_for


class Work(NamedTuple):
    """What must be computed for a sequence because the caches do not hold it."""

    tokens: int
    images: dict[str, int]  # tokens by key


_Place = tuple[int, int, str]  # a priority, a number in the order of arrival, and a request's id


class RequestQueue:
    """Ordered by priority, and then by arrival. It keeps running totals, so that nothing has to iterate over it."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._entries: dict[str, tuple[Sequence, Work, _Place]] = {}
        self._order: list[_Place] = []
        self._arrivals = count(1)
        self._wanted_images: Counter[str] = Counter()
        self.tokens = self.image_tokens = self.pages = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for sequence, _, _ in self._entries.values())

    @property
    def first(self) -> Sequence:
        return self._entries[self._order[0][2]][0]

    def add(self, sequence: Sequence, work: Work, in_front: bool = False) -> None:
        """`in_front` puts it before the others of its priority."""
        arrival = next(self._arrivals)
        place = sequence.request.priority, -arrival if in_front else arrival, sequence.id
        self._entries[sequence.id] = sequence, work, place
        insort(self._order, place)
        self._count(sequence, work, 1)

    def discard(self, request_id: str) -> None:
        if entry := self._entries.pop(request_id, None):
            sequence, work, place = entry
            del self._order[bisect_left(self._order, place)]
            self._count(sequence, work, -1)

    def _count(self, sequence: Sequence, work: Work, sign: int) -> None:
        self.tokens += sign * work.tokens
        self.pages += sign * pages_for(sequence.num_tokens, self._page_size)
        for key, tokens in work.images.items():
            before = self._wanted_images.pop(key, 0)
            if after := before + sign:
                self._wanted_images[key] = after
            if not (before and after):  # an image counts once, however many wait for it
                self.image_tokens += sign * tokens

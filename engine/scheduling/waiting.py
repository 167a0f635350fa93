"""The queue of sequences that hold no pages."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from engine.scheduling.sequence import Sequence
from engine.types import pages_for


class Work(NamedTuple):
    """What a sequence needs that the caches do not hold."""

    tokens: int
    images: dict[str, int]  # tokens by key


class Queue:
    """It keeps running totals, so that nothing has to walk it."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._entries: OrderedDict[str, tuple[Sequence, Work]] = OrderedDict()
        self._wanted_images: Counter[str] = Counter()
        self.tokens = self.image_tokens = self.pages = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def first(self) -> Sequence:
        return next(iter(self._entries.values()))[0]

    def add(self, sequence: Sequence, work: Work, in_front: bool = False) -> None:
        self.discard(sequence.id)
        self._entries[sequence.id] = sequence, work
        self._entries.move_to_end(sequence.id, last=not in_front)
        self._count(sequence, work, 1)

    def discard(self, request_id: str) -> None:
        if entry := self._entries.pop(request_id, None):
            self._count(*entry, -1)

    def _count(self, sequence: Sequence, work: Work, sign: int) -> None:
        self.tokens += sign * work.tokens
        self.pages += sign * pages_for(sequence.known, self._page_size)
        for key, tokens in work.images.items():
            before = self._wanted_images.pop(key, 0)
            if after := before + sign:
                self._wanted_images[key] = after
            if not (before and after):  # an image counts once, however many wait for it
                self.image_tokens += sign * tokens

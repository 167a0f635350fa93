"""Which snapshot of a recurrent state to give up first."""

from collections import OrderedDict
from collections.abc import Container
from itertools import chain


class Snapshots:
    """Slots by key, in a segmented LRU.

    A chat needs only its newest snapshot, but each turn takes several. Under plain LRU those would push out the newest
    of other chats. So only a prompt's last snapshot is protected at once. The others are on probation until they are
    used, and the one that a chat has moved on from is the first to go.
    """

    def __init__(self) -> None:
        self._protected: OrderedDict[bytes, int] = OrderedDict()  # each is least recently used first
        self._probation: OrderedDict[bytes, int] = OrderedDict()
        self._shared: set[bytes] = set()  # those that were promoted, as a system prompt's is

    def __contains__(self, key: bytes) -> bool:
        return key in self._protected or key in self._probation

    def __len__(self) -> int:
        return len(self._protected) + len(self._probation)

    def add(self, key: bytes, slot: int, last: bool) -> None:
        (self._protected if last else self._probation)[key] = slot

    def use(self, key: bytes) -> int:
        if key in self._probation:
            self._protected[key] = self._probation.pop(key)
            self._shared.add(key)
        self._protected.move_to_end(key)
        return self._protected[key]

    def supersede(self, key: bytes) -> None:
        """A longer prompt has gone on from this snapshot, and takes one of its own."""
        if key in self._protected and key not in self._shared:
            self._probation[key] = self._protected.pop(key)
            self._probation.move_to_end(key, last=False)

    def evict(self, pinned: Container[int]) -> int:
        """Returns the freed slot. An eighth of the snapshots may stay on probation, or none could ever be promoted."""
        segments = [self._probation, self._protected][:: 1 if 8 * len(self._probation) > len(self) else -1]
        key, slot = next(item for item in chain(*(each.items() for each in segments)) if item[1] not in pinned)
        for segment in segments:
            segment.pop(key, None)
        self._shared.discard(key)
        return slot

    def clear(self) -> list[int]:
        return [self.evict(()) for _ in range(len(self))]

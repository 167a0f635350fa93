"""A resource that coroutines wait for in turn."""

import asyncio
import heapq
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

Rank = tuple[int, ...]  # the lowest is served first


class Budget:
    """Claims are granted in order of rank and then of arrival, so that small ones cannot starve a large one."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._waiting: list[tuple[Rank, int, int, asyncio.Future[None]]] = []  # a heap
        self._arrivals = count()

    async def take(self, amount: int) -> None:
        granted = self._ask(amount, ())
        try:
            await granted
        except asyncio.CancelledError:
            self.give(0 if granted.cancelled() else amount)
            raise

    def give(self, amount: int) -> None:
        self.free += amount
        self._grant()

    @contextmanager
    def claim(self, amount: int, rank: Rank) -> Iterator[asyncio.Future[None]]:
        """The future ends once the amount is granted, and the block holds it from then. Too much means all of it."""
        granted = self._ask(amount := min(amount, self.size), rank)
        try:
            yield granted
        finally:
            granted.cancel()
            self.give(0 if granted.cancelled() or granted.exception() else amount)

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        """Ends every wait with an error."""
        waiting, self._waiting = self._waiting, []
        for *_, granted in waiting:
            if not granted.cancelled():
                granted.set_exception(make_error())

    def _ask(self, amount: int, rank: Rank) -> asyncio.Future[None]:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), amount, granted))
        self._grant()
        return granted

    def _grant(self) -> None:
        while self._waiting:
            *_, amount, granted = self._waiting[0]
            if not granted.cancelled():
                if amount > self.free:
                    return
                self.free -= amount
                granted.set_result(None)
            heapq.heappop(self._waiting)

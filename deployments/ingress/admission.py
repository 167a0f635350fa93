"""Which requests an ingress takes in, and when each goes on to the model.

A request is taken in while there is memory for its body and its compressed files. It waits here until the model is
nearly ready for it. Only then are its files decoded, since pixels take many times their room.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from deployments.ingress.budget import Budget, Rank
from deployments.ingress.errors import ApiError, unavailable
from deployments.settings import Settings

_PIXEL_SHARE = 1 / 3  # of --max-held-bytes. It is set apart, so that a long queue cannot starve the batch.


class Intake:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.open = self.waiting = self.bytes_held = 0
        self.places = Budget(settings.requests_per_replica * settings.replicas_per_ingress)  # one for each answer
        self.pixels = Budget(max(1, int(settings.max_held_bytes * _PIXEL_SHARE)))  # in bytes
        self._arrivals = count()

    @contextmanager
    def slot(self) -> Iterator[None]:
        if self._settings.max_concurrent_requests and self.open >= (limit := self._settings.requests_per_ingress):
            message = f"The server is at its limit of {limit} requests (--max-concurrent-requests)."
            raise ApiError(429, message, code="overloaded")
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1

    def trade_bytes(self, before: int, after: int) -> None:
        """Change what one request holds besides pixels. A request that is alone may hold any amount."""
        others, limit = self.bytes_held - before, self._settings.max_held_bytes
        if after > before and others and others + after > limit - self.pixels.size:
            message = f"Other requests hold the server's {limit} bytes for bodies and pixels (--max-held-bytes)."
            raise ApiError(429, message, code="overloaded")
        self.bytes_held = others + after

    def rank(self, priority: int) -> Rank:
        return priority, next(self._arrivals)

    def pixel_claim(self, size: int) -> int:
        """Small pictures count as more, so that no more requests hold pixels than the model has places."""
        return size and max(size, self.pixels.size // self.places.size)

    def turn_away(self, message: str) -> None:
        """The model cannot be reached. Otherwise each request that waits here would find that out in its turn."""
        for budget in (self.pixels, self.places):
            budget.fail_all(lambda: unavailable(message))

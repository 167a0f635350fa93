"""Which requests an ingress takes in, and when each goes on to the model.

A request is taken in while there is memory for its body and its compressed files. It waits here until the model is
nearly ready for it. Only then are its files decoded, since pixels take many times their room.
"""

from asyncio import Future
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

from deployments.budget import Budget
from deployments.ingress.errors import ApiError, unavailable
from deployments.settings import Settings

_HOST_SHARE = 1 / 4  # of the host's memory. That is the limit if the flag is not given and its default is less.
_PIXEL_SHARE = 1 / 3  # of --max-held-bytes. It is set apart, so that a long queue cannot starve the batch.


class Admission:
    def __init__(self, settings: Settings, host_memory: int = 0) -> None:
        self._settings, self._max_bytes = settings, settings.max_held_bytes
        if "max_held_bytes" not in settings.model_fields_set:
            self._max_bytes = max(self._max_bytes, int(host_memory * _HOST_SHARE) // settings.ingress_replicas[1])
        self.open = self.waiting = self.bytes_held = 0
        self.places = Budget(settings.requests_per_replica * settings.replicas_per_ingress)  # one for each answer
        self.pixels = Budget(max(1, int(self._max_bytes * _PIXEL_SHARE)))  # in bytes
        self._arrivals = count()

    @contextmanager
    def slot(self) -> Iterator[None]:
        if self.open >= (limit := self._settings.requests_per_ingress):
            flag = "--max-concurrent-requests" if self._settings.max_concurrent_requests else "--max-held-bytes"
            message = f"The server is at its limit of {limit} requests ({flag})."
            raise ApiError(429, message, code="overloaded")
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1

    def trade_bytes(self, before: int, after: int) -> None:
        """Change what one request holds besides pixels. A request that is alone may hold any amount."""
        others, limit = self.bytes_held - before, self._max_bytes
        if after > before and others and others + after > limit - self.pixels.size:
            message = f"Other requests hold the server's {limit} bytes for bodies and pixels (--max-held-bytes)."
            raise ApiError(429, message, code="overloaded")
        self.bytes_held = others + after

    def turn(
        self, claims: ExitStack, answers: int, pixel_bytes: int, priority: int
    ) -> Generator[Future[None], None, None]:
        """What a request must wait for, one after another. Afterwards `claims` holds its places and its pixels."""
        rank = priority, next(self._arrivals)
        self.waiting += 1
        try:
            place = claims.enter_context(ExitStack())
            yield place.enter_context(self.places.claim(answers, rank))
            if pixel_bytes and not (pixels := claims.enter_context(self.pixels.claim(pixel_bytes, rank))).done():
                place.close()  # so that requests without pictures can use it meanwhile
                yield pixels
                yield claims.enter_context(self.places.claim(answers, rank))
        finally:
            self.waiting -= 1

    def turn_away(self, message: str) -> None:
        """The model cannot be reached. Otherwise each request that waits here would find that out in its turn."""
        for budget in (self.pixels, self.places):
            budget.fail_all(lambda: unavailable(message))

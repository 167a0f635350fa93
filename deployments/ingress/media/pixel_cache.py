"""Decoded images, kept for later requests. A chat sends every earlier image again with each turn."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable

from engine.types import Image


class PixelCache:
    """The least recently used go first. Requests share the arrays, which are read-only."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.held_bytes = max_bytes, 0
        self._kept: OrderedDict[Hashable, list[Image]] = OrderedDict()
        self._decoding: dict[Hashable, asyncio.Event] = {}

    async def get(self, key: Hashable, decode: Callable[[], Awaitable[list[Image]]]) -> list[Image]:
        """One request at a time decodes a key. If it fails or leaves, the next tries, and gets an error of its own."""
        while ended := self._decoding.get(key):
            await ended.wait()
        if key in self._kept:
            self._kept.move_to_end(key)
            return self._kept[key]
        self._decoding[key] = asyncio.Event()
        try:
            self._kept[key] = spans = await decode()
        finally:
            self._decoding.pop(key).set()
        self.held_bytes += _size(spans)
        while self.held_bytes > self.max_bytes:
            self.held_bytes -= _size(self._kept.popitem(last=False)[1])
        return spans


def _size(spans: list[Image]) -> int:
    return sum(image.pixels.nbytes for image in spans)

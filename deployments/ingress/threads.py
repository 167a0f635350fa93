"""Keeping slow work off the event loop, without paying for a thread where the work is slight."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

_SMALL_BYTES = 2048

T = TypeVar("T")


async def aside_if_large(size: float, work: Callable[[], T]) -> T:
    """`size` is that of the text that `work` reads."""
    return work() if size <= _SMALL_BYTES else await asyncio.to_thread(work)

"""Our own limit on a picture's pixels, in place of Pillow's while we read a file.

`PIL.Image.MAX_IMAGE_PIXELS` belongs to the host program, and raising it even for a moment would drop the guard on the
program's other threads. Pillow has no limit for a single call, so the one function that reads the global is wrapped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import PIL.Image

_ours: ContextVar[Callable[[int, int], None] | None] = ContextVar("pixel_limit", default=None)
_pillows = PIL.Image._decompression_bomb_check


@contextmanager
def pixel_limit(check: Callable[[int, int], None]) -> Iterator[None]:
    """On this thread only, Pillow calls `check` with a width and a height wherever it would apply its own limit."""
    token = _ours.set(check)
    try:
        yield
    finally:
        _ours.reset(token)


def _check(size: tuple[int, int], **options: Any) -> None:
    if check := _ours.get():
        check(*size)
    else:
        _pillows(size, **options)


PIL.Image._decompression_bomb_check = _check

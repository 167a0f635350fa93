"""The names of pages in the prefix cache."""

from hashlib import sha256

from engine.types import IntArray, Span


def root_key(adapter: str | None, cache_salt: str | None = None) -> bytes:
    """What comes before the first page. A replica's adapters never change, so there a name stands for its weights."""
    return sha256(repr((adapter, cache_salt)).encode()).digest()


def page_key(previous: bytes, start: int, token_ids: IntArray, positions: IntArray, spans: tuple[Span, ...]) -> bytes:
    """A hash of all that a page's keys and values depend on. It is cryptographic, since clients choose the input.

    An image's tokens all have one id, and a video's timing shows only in its positions.
    """
    images = [(image.key, *map(int, (*image.grid, first - start))) for first, image in spans]
    return sha256(previous + token_ids.tobytes() + positions.tobytes() + repr(images).encode()).digest()

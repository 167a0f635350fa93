"""The hashes that identify pages in the prefix cache."""

from hashlib import sha256

from engine.types import IntArray, Span


def root_key(adapter: str | None, cache_salt: str | None = None) -> bytes:
    """The parent hash of a first page. `adapter` is a `Request`'s, which never stands for two sets of weights."""
    return sha256(repr((adapter, cache_salt)).encode()).digest()


def page_key(previous: bytes, start: int, token_ids: IntArray, positions: IntArray, spans: tuple[Span, ...]) -> bytes:
    """Hash everything that a page's keys and values depend on.

    The hash is cryptographic because clients choose the input. Token ids alone are not enough: all image tokens have
    the same id, and a video's timing shows only in its positions.
    """
    images = [(image.key, *map(int, (*image.grid, first - start))) for first, image in spans]
    return sha256(previous + token_ids.tobytes() + positions.tobytes() + repr(images).encode()).digest()

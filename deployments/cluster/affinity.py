"""Choosing a replica for a prompt: one that has seen its start and its images, unless that one is much busier."""

import hashlib
import random
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from engine.types import Request

_BLOCK_TOKENS = 64
_REMEMBERED_PIECES = 2**16
_REPLICAS_PER_PIECE = 4
_WORTH_FOLLOWING = 0.2  # the share of a prompt by which one replica must lead for it to matter
_WORTH_HASHING = 256  # tokens


class Piece(NamedTuple):
    """An image, keyed by its pixels, or a block of text, keyed by the whole prompt up to its end."""

    key: bytes
    tokens: int
    is_image: bool


class Candidate(NamedTuple):
    name: str
    requests: int
    backlog_seconds: float


def footprint(request: Request) -> list[Piece]:
    pieces: list[Piece] = []
    so_far = hashlib.blake2b(repr((request.adapter, request.cache_salt)).encode(), digest_size=8)

    def text(start: int, end: int) -> None:
        for first in range(start, end, _BLOCK_TOKENS):
            block = request.token_ids[first : min(first + _BLOCK_TOKENS, end)]
            so_far.update(block.tobytes())
            pieces.append(Piece(so_far.digest(), len(block), False))

    done = 0
    for span in request.spans:
        text(done, span.start)
        pieces.append(Piece(span.image.key.encode(), span.image.num_tokens, True))
        so_far.update(pieces[-1].key)
        done = span.end
    text(done, len(request.token_ids))
    return pieces


class Sightings:
    """Remembers which replicas the most recent pieces were sent to."""

    def __init__(self) -> None:
        self._where: OrderedDict[bytes, tuple[str, ...]] = OrderedDict()

    def add(self, pieces: Sequence[Piece], replica: str) -> None:
        for piece in pieces:
            others = [name for name in self._where.pop(piece.key, ()) if name != replica]
            self._where[piece.key] = (replica, *others[: _REPLICAS_PER_PIECE - 1])
        while len(self._where) > _REMEMBERED_PIECES:
            self._where.popitem(last=False)

    def tokens_seen(self, pieces: Sequence[Piece]) -> Counter[str]:
        seen: Counter[str] = Counter()
        for piece in pieces:
            for replica in self._where.get(piece.key, ()):
                seen[replica] += piece.tokens
        return seen


def choose(candidates: Sequence[Candidate], pieces: Sequence[Piece], sightings: Sightings, by_hash: bool) -> str:
    """`by_hash` is for when there are several ingresses.

    They share no memory, but with a hash they all send a new prompt to the same replica.
    """
    calm = _not_much_busier(candidates)
    seen, tokens = sightings.tokens_seen(pieces), sum(piece.tokens for piece in pieces)
    enough = max(seen[replica.name] for replica in calm) - _WORTH_FOLLOWING * tokens
    if by_hash and enough <= 0 and tokens >= _WORTH_HASHING:
        # Every turn of a conversation has the same first image. Adding a replica moves only its own share.
        root = next((piece for piece in pieces if piece.is_image), pieces[0]).key
        return max(calm, key=lambda replica: hashlib.blake2b(root + replica.name.encode()).digest()).name
    familiar = [replica for replica in calm if seen[replica.name] >= enough]
    return min(familiar, key=lambda replica: (replica.requests, random.random())).name


def _not_much_busier(candidates: Sequence[Candidate]) -> list[Candidate]:
    # The count of requests is checked first. It is always current, so it stops a rush to a replica whose backlog was
    # low a moment ago.
    most_requests = 1.5 * min(replica.requests for replica in candidates) + 2
    calm = [replica for replica in candidates if replica.requests <= most_requests]
    most_backlog = 1.5 * min(replica.backlog_seconds for replica in calm) + 1
    return [replica for replica in calm if replica.backlog_seconds <= most_backlog]

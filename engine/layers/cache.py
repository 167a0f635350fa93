"""Describes what each layer keeps between steps. It imports no torch, because memory planning uses it too."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from engine.checkpoint.spec import TextSpec
from engine.parallel.plan import Slice

Shape = tuple[int, ...]

STATE_ITEMSIZE = 4  # states are float32, since rounding errors would accumulate in them


class CacheSpec(NamedTuple):
    """The shapes of one layer's cache on one rank."""

    per_token: tuple[Shape, ...] = ()  # kept in pages, in the KV cache's dtype
    per_sequence: tuple[Shape, ...] = ()  # a fixed-size state, stored at the sequence's request index


def cache_specs(text: TextSpec, shard: Slice) -> list[CacheSpec]:
    """Returns one spec for each layer of the decoder."""
    keys = values = (len(shard.kv_heads), text.head_size)
    return [CacheSpec(per_token=(keys, values))] * text.num_layers


def bytes_per_token(specs: Iterable[CacheSpec], itemsize: int) -> int:
    return itemsize * sum(math.prod(shape) for spec in specs for shape in spec.per_token)


def bytes_per_sequence(specs: Iterable[CacheSpec]) -> int:
    return STATE_ITEMSIZE * sum(math.prod(shape) for spec in specs for shape in spec.per_sequence)

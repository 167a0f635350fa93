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
    per_sequence: tuple[Shape, ...] = ()  # a recurrent state, kept in a slot of the state pool


def cache_specs(text: TextSpec, shard: Slice) -> list[CacheSpec]:
    """Returns one spec for each layer of the decoder, and then one for the MTP head if it is in use."""
    keys = values = (len(shard.kv_heads), text.head_size)
    specs = [CacheSpec(per_token=(keys, values))] * (text.num_layers + text.mtp_head)
    if linear := text.linear_attention:
        key_heads = len(shard.linear_heads)
        conv_inputs = (linear.conv_width - 1, linear.conv_channels(key_heads))
        memory = (key_heads * linear.value_heads // linear.key_heads, linear.key_size, linear.value_size)
        for layer in linear.layers:
            specs[layer] = CacheSpec(per_sequence=(conv_inputs, memory))
    return specs


def bytes_per_token(specs: Iterable[CacheSpec], itemsize: int) -> int:
    return itemsize * sum(math.prod(shape) for spec in specs for shape in spec.per_token)


def bytes_per_sequence(specs: Iterable[CacheSpec]) -> int:
    return STATE_ITEMSIZE * sum(math.prod(shape) for spec in specs for shape in spec.per_sequence)

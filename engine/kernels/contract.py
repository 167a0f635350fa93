"""What the model asks of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

Tensor = torch.Tensor
# (queries [T, heads, size], key pages, value pages [pages, page_size, kv_heads, size]) -> [T, heads, size]
PagedAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
# (queries, keys, values, all [P, heads, size]) -> [P, heads, size]
ImageAttention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PagedLayout:
    """Where each of S sequences has its queries and its keys. A sequence's queries are its last keys."""

    query_starts: Tensor  # [S + 1] int32
    kv_starts: Tensor  # [S + 1] int32: the running sum of kv_lengths
    kv_lengths: Tensor  # [S] int32
    page_table: Tensor  # [S, pages] int32
    max_query_length: int
    max_kv_length: int  # may be an upper bound
    page_size: int


class Rotation(NamedTuple):
    """Channel i of a head is paired with channel i + head_size / 2."""

    cos: Tensor  # [T, 1, head_size] float32
    sin: Tensor  # the same, with its first half negated


@dataclass(frozen=True)
class Kernels:
    """One implementation for each role. Those for attention are set up once a step, and return what layers call."""

    # Causal, grouped-query attention over the cache, which already holds this step's keys.
    decode: Callable[[PagedLayout], PagedAttention]  # every sequence has one query
    prefill: Callable[[PagedLayout], PagedAttention]
    # Full attention within each of several images, given their lengths, laid end to end.
    images: Callable[[list[int], torch.device], ImageAttention]
    # (x, residual, weight, eps): adds x to the residual in place, and returns the norm of the sum.
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    # (qkv [T, heads + 2 * kv_heads, size], cos, sin, key pages, value pages, slots [T] int64): rotates queries and
    # keys, writes keys and values to their slots, and returns the queries.
    rope_and_cache: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    # [T, 2 * width] -> [T, width]: SiLU of the first half, times the second.
    silu_mul: Callable[[Tensor], Tensor]
    # (x [P, heads, size], cos, sin): the vision encoder's queries or keys, rotated.
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    # x * sigmoid(1.702 x). It may overwrite x.
    quick_gelu: Callable[[Tensor], Tensor]
    back_ends: dict[str, str]  # by role
    fell_back: bool  # whether a better kernel failed its check

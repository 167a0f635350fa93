"""The interface that every kernel back end implements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Tensor = torch.Tensor
# (queries [T, heads, size], key pages, value pages [pages, page_size, kv_heads, size]) -> [T, heads, size]
PagedAttention = Callable[[Tensor, Tensor, Tensor], Tensor]
# (queries, keys, values, all [P, heads, size]) -> [P, heads, size]
ImageAttention = Callable[[Tensor, Tensor, Tensor], Tensor]

NOT_FINITE = -1  # returned instead of a token for a row of logits that overflowed


@dataclass(frozen=True)
class PagedLayout:
    """Where each of S sequences has its queries and keys. The queries are the sequence's last tokens.

    In a graph, the integer fields are upper bounds, and a sequence may have no queries.
    """

    query_starts: Tensor  # [S + 1] int32
    kv_starts: Tensor  # [S + 1] int32: the running sum of kv_lengths
    kv_lengths: Tensor  # [S] int32
    page_table: Tensor  # [S, pages] int32
    max_query_length: int
    max_kv_length: int
    page_size: int
    num_decodes: int  # sequences with one query
    num_prefills: int  # sequences with several


class Rotation(NamedTuple):
    """Channel i of a head is paired with channel i + head_size / 2."""

    cos: Tensor  # [T, 1, head_size] float32
    sin: Tensor  # the same, with its first half negated


class HeadNorm(NamedTuple):
    """An RMS norm of each query head and each key head."""

    weight: Tensor  # [heads + kv_heads, head_size]
    eps: float


RopeAndCache = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, HeadNorm | None], Tensor]


# The sampling parameters for one row of logits. A temperature of 0 is greedy, and a top_k of 0 keeps every token.
# `position` is the index of the new token in its answer.
SAMPLING_ROW = np.dtype([("temperature", "f4"), ("top_p", "f4"), ("top_k", "i8"), ("seed", "i8"), ("position", "i8")])
SamplingRows = NDArray[np.void]  # an array of SAMPLING_ROW, on the host


@dataclass(frozen=True)
class Kernels:
    """One kernel for each operation, or "role". Attention is set up once per step, which returns what layers call."""

    # Causal, grouped-query attention over the cache, which already holds this step's keys.
    decode: Callable[[PagedLayout], PagedAttention]  # every sequence has one query
    prefill: Callable[[PagedLayout], PagedAttention]  # any mix of prefills and decodes
    # Full attention within each of several images, given their lengths, laid end to end.
    images: Callable[[list[int], torch.device], ImageAttention]
    # (x, residual, weight, eps): adds x to the residual in place, and returns the norm of the sum.
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    # (x, residual, weight, bias, eps): the same with a layer norm.
    add_layer_norm: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
    # (qkv [T, heads + 2 * kv_heads, size], cos, sin, key pages, value pages, slots [T] int64, norm): normalizes and
    # rotates queries and keys, writes keys and values to their slots, and returns the queries. It may overwrite qkv.
    rope_and_cache: RopeAndCache
    # [T, 2 * width] -> [T, width]: SiLU of the first half, times the second.
    silu_mul: Callable[[Tensor], Tensor]
    # (x [P, heads, size], cos, sin): the vision encoder's queries and keys, rotated.
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    # x * sigmoid(1.702 x). It may overwrite x.
    quick_gelu: Callable[[Tensor], Tensor]
    # (logits [rows, vocab], params) -> [rows] int64: a token for each row, or NOT_FINITE.
    sample: Callable[[Tensor, SamplingRows], Tensor]
    back_ends: dict[str, str]  # by role
    fell_back: bool  # whether a better kernel failed its check

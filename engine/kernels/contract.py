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
    """The first `size` channels of a head rotate, channel i with channel i + size / 2. Any others pass unchanged."""

    cos: Tensor  # [T, 1, size] float32
    sin: Tensor  # the same, with its first half negated


class HeadNorm(NamedTuple):
    """An RMS norm of each query head and each key head."""

    weight: Tensor  # [heads + kv_heads, head_size], in the heads' dtype or in float32
    eps: float


RopeAndCache = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, HeadNorm | None], Tensor]


class StateLayout(NamedTuple):
    """Where each of S chunks has its tokens, and its recurrent state before and after them.

    A chunk and the CONTINUED chunks after it are a run, which is computed in order. Runs may be computed at the same
    time: several may read one slot, but a slot that one run writes is neither read nor written by another. A run may
    overwrite the slot that it read. In a graph, the last chunks may have no tokens; those are FRESH and DISCARDED.
    """

    query_starts: Tensor  # [S + 1] int32
    sources: Tensor  # [S] int32: a slot, FRESH or CONTINUED
    targets: Tensor  # [S] int32: a slot or DISCARDED


class DeltaWeights(NamedTuple):
    """The small weights of a Gated DeltaNet layer, all in float32."""

    conv: Tensor  # [width, channels]; the last row multiplies the newest token
    rate: Tensor  # [value_heads]: a head decays by exp(-rate * softplus(a + dt_bias))
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_size]
    eps: float


# (qkvz [T, channels + value_heads * value_size], ba [T, 2 * value_heads], weights,
#  conv states [slots, width - 1, channels], states [slots, value_heads, key_size, value_size])
#  -> [T, value_heads * value_size]
# The channels are all queries, then all keys, then all values. A key head serves a run of neighbouring value heads.
# Both kinds of state are float32. A conv state holds the convolution's latest inputs, oldest first.
GatedDelta = Callable[[Tensor, Tensor, DeltaWeights, Tensor, Tensor], Tensor]


# The sampling parameters for one row of logits. A temperature of 0 is greedy, and a top_k of 0 keeps every token.
# `position` is the index of the new token in its answer. The order is vLLM's: temperature, min_p, top_k and top_p.
SAMPLING_ROW = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("top_k", "i8"), ("seed", "i8"), ("position", "i8"), ("min_p", "f8")]
)
SamplingRows = NDArray[np.void]  # an array of SAMPLING_ROW, on the host


@dataclass(frozen=True)
class Kernels:
    """One kernel for each operation, or "role". Attention is set up once per step, which returns what layers call."""

    # Causal, grouped-query attention over the cache, which already holds this step's keys.
    decode: Callable[[PagedLayout], PagedAttention]  # every sequence has one query
    prefill: Callable[[PagedLayout], PagedAttention]  # any mix of prefills and decodes
    # Full attention within each of several images, given their lengths, laid end to end.
    images: Callable[[list[int], torch.device], ImageAttention]
    # (x, residual, weight, eps): adds x to the residual in place, and returns the norm of the sum. The weight may be
    # float32 when x is not.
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
    # All of a Gated DeltaNet layer between its matmuls: the convolution, the delta rule and the gated norm. They are
    # None for a model without such layers.
    delta_decode: Callable[[StateLayout], GatedDelta] | None = None  # every chunk has one token
    delta_prefill: Callable[[StateLayout], GatedDelta] | None = None  # any mix of lengths

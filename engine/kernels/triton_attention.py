"""Paged, grouped-query attention in Triton. It reads the cache in place, and every length on the device."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from engine.kernels.contract import PagedAttention, PagedLayout
from engine.kernels.narrow_cache import as_bytes
from engine.kernels.triton_packed import e4m3_to_half

_BUSY_PROGRAMS = 512  # a few for each multiprocessor of the largest cards
_MAX_SPLITS = 64
_MIN_DOT = 16  # the compiler's smallest side of a matrix product


def decode(layout: PagedLayout) -> PagedAttention:
    return lambda q, keys, values: _decode(q, keys, values, layout.page_table, layout.kv_lengths)


def prefill(layout: PagedLayout) -> PagedAttention:
    where = (layout.page_table, layout.kv_lengths, layout.query_starts, layout.max_query_length)
    return lambda q, keys, values: _prefill(q, keys, values, *where)


@triton.jit
def _read(pointers, written, like, CACHE: tl.constexpr):
    """Keys or values in the dtype of `like`. 8-bit floats come as bytes, so that any card can read them."""
    if CACHE == "float8_e4m3fn":
        values = e4m3_to_half(tl.load(pointers, written, 0)).to(tl.float32) * 256.0
    elif CACHE == "float8_e5m2":  # the upper half of a float16
        values = (tl.load(pointers, written, 0).to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        values = tl.load(pointers, written, 0.0)
    return values.to(like.dtype)


@triton.jit
def _attend(
    q, visible, start, end, keys, values, pages, scale,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    """Online softmax of q [ROWS, CHANNELS] over keys `start` to `end`, of which row r sees those below visible[r].

    Returns the output and the base-2 logarithm of the softmax's sum. `start` is a multiple of KEYS, as PAGE is,
    so a block of keys lies in one page.
    """
    channels = tl.arange(0, CHANNELS)
    best = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row which has seen nothing makes no NaN
    total = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, CHANNELS], tl.float32)
    for first in range(start, end, KEYS):
        index = first + tl.arange(0, KEYS)
        slots = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + index % PAGE
        at = slots[:, None] * (KV_HEADS * SIZE) + channels[None, :]
        written = (index < end)[:, None] & (channels < SIZE)[None, :]
        scores = tl.dot(q, tl.trans(_read(keys + at, written, q, CACHE)), input_precision="ieee") * scale
        scores = tl.where(index[None, :] < visible[:, None], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        v = _read(values + at, written, q, CACHE)
        out = out * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        best = new_best
    total = tl.maximum(total, 1.0)  # it is at least 1 for a row that has seen a key
    return out / total[:, None], best + tl.log2(total)


# Triton compiles a kernel anew for an argument that is 1, or a multiple of 16. These vary from step to step.
@triton.jit(do_not_specialize=["page_table", "kv_lengths", "table_width", "splits"])
def _decode_kernel(
    queries, key_pages, value_pages, partial_out, partial_log_sum, page_table, kv_lengths,
    query_stride, table_width, splits, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    """One program for each sequence, KV head and stretch of the context. Its rows are that KV head's query heads."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(kv_lengths + sequence)
    stretch = tl.cdiv(tl.cdiv(length, splits), KEYS) * KEYS
    end = tl.minimum((split + 1) * stretch, length)
    rows, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    heads = kv_head * GROUP + rows
    inside = (rows < GROUP)[:, None] & (channels < SIZE)[None, :]
    q = tl.load(queries + sequence * query_stride + heads[:, None] * SIZE + channels[None, :], inside, 0.0)
    out, log_sum = _attend(
        q, tl.zeros([ROWS], tl.int32) + end, split * stretch, end,
        key_pages + kv_head * SIZE, value_pages + kv_head * SIZE, page_table + sequence * table_width, scale,
        KV_HEADS, SIZE, PAGE, ROWS, KEYS, CHANNELS, CACHE,
    )  # fmt: skip
    at = (sequence * KV_HEADS * GROUP + heads) * splits + split
    tl.store(partial_out + at[:, None] * SIZE + channels[None, :], out, inside)
    tl.store(partial_log_sum + at, log_sum, rows < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_kernel(
    partial_out, partial_log_sum, out, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr
):
    """One program for each sequence and head: the stretches' outputs, weighted by their softmax sums."""
    split, channels = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    at = tl.program_id(0) * splits + split
    log_sum = tl.load(partial_log_sum + at, split < splits, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    inside = (split < splits)[:, None] & (channels < SIZE)[None, :]
    parts = tl.load(partial_out + at[:, None] * SIZE + channels[None, :], inside, 0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * SIZE + channels, merged.to(out.dtype.element_ty), channels < SIZE)


@torch.library.custom_op("qwen2vl::decode_attention", mutates_args=[])
def _decode(
    q: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    page_table: torch.Tensor,
    kv_lengths: torch.Tensor,
) -> torch.Tensor:
    (sequences, heads, size), shape = q.shape, _constants(q, key_pages, value_pages)
    # Depends on the batch size alone, so that a captured graph serves any lengths.
    splits = min(_MAX_SPLITS, triton.cdiv(_BUSY_PROGRAMS, sequences * shape["KV_HEADS"]))
    partial_out = q.new_empty((sequences, heads, splits, size), dtype=torch.float32)
    partial_log_sum = q.new_empty((sequences, heads, splits), dtype=torch.float32)
    _decode_kernel[(sequences, shape["KV_HEADS"], splits)](
        q, as_bytes(key_pages), as_bytes(value_pages), partial_out, partial_log_sum, page_table, kv_lengths,
        q.stride(0), page_table.stride(0), splits, _scale(size),
        ROWS=max(_MIN_DOT, triton.next_power_of_2(shape["GROUP"])), num_stages=2, **shape,
    )  # fmt: skip
    out = q.new_empty(q.shape)
    _merge_kernel[(sequences * heads,)](partial_out, partial_log_sum, out, splits, size, _MAX_SPLITS, shape["CHANNELS"])
    return out


@triton.jit(do_not_specialize=["page_table", "kv_lengths", "query_starts", "table_width"])
def _prefill_kernel(
    queries, key_pages, value_pages, out, page_table, kv_lengths, query_starts, query_stride, table_width, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    """One program for each block of a sequence's queries, and each head."""
    first_row, sequence, head = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if first_row < count:
        past = tl.load(kv_lengths + sequence) - count
        rows, channels = first_row + tl.arange(0, ROWS), tl.arange(0, CHANNELS)
        tokens = (first_token + rows).to(tl.int64)[:, None]
        inside = (rows < count)[:, None] & (channels < SIZE)[None, :]
        q = tl.load(queries + tokens * query_stride + head * SIZE + channels[None, :], inside, 0.0)
        kv_at = head // GROUP * SIZE
        result, _ = _attend(
            q, past + rows + 1, 0, past + tl.minimum(first_row + ROWS, count),
            key_pages + kv_at, value_pages + kv_at, page_table + sequence * table_width, scale,
            KV_HEADS, SIZE, PAGE, ROWS, KEYS, CHANNELS, CACHE,
        )  # fmt: skip
        at = (tokens * (KV_HEADS * GROUP) + head) * SIZE + channels[None, :]
        tl.store(out + at, result.to(out.dtype.element_ty), inside)


@torch.library.custom_op("qwen2vl::prefill_attention", mutates_args=[])
def _prefill(
    q: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    page_table: torch.Tensor,
    kv_lengths: torch.Tensor,
    query_starts: torch.Tensor,
    max_query_length: int,
) -> torch.Tensor:
    out, shape = q.new_empty(q.shape), _constants(q, key_pages, value_pages)
    rows = shape["KEYS"]
    _prefill_kernel[(triton.cdiv(max_query_length, rows), len(kv_lengths), q.shape[1])](
        q, as_bytes(key_pages), as_bytes(value_pages), out, page_table, kv_lengths, query_starts,
        q.stride(0), page_table.stride(0), _scale(q.shape[2]), ROWS=rows, num_stages=2, **shape,
    )  # fmt: skip
    return out


def _constants(q: torch.Tensor, key_pages: torch.Tensor, value_pages: torch.Tensor) -> dict[str, Any]:
    _, page_size, kv_heads, size = key_pages.shape
    keys = 128 // q.element_size()  # so that blocks of any dtype take the same shared memory
    assert all(tensor.is_contiguous() for tensor in (q[0], key_pages, value_pages))
    assert page_size % keys == 0
    return {
        "GROUP": q.shape[1] // kv_heads,
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "PAGE": page_size,
        "KEYS": keys,
        "CHANNELS": max(_MIN_DOT, triton.next_power_of_2(size)),
        "CACHE": str(key_pages.dtype).removeprefix("torch."),
    }


def _scale(head_size: int) -> float:
    return math.log2(math.e) / math.sqrt(head_size)  # the kernels' exponentials are base 2


_decode.register_fake(lambda q, *_: q.new_empty(q.shape))
_prefill.register_fake(lambda q, *_: q.new_empty(q.shape))

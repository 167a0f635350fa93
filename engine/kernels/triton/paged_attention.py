"""Causal, grouped-query attention over the paged cache.

Sequences with one query go to the decode kernel, which splits their keys across the card. The others go to the prefill
kernel, in tiles of queries. A small kernel lists that work once a step from the lengths on the device, so a captured
graph serves any lengths.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.contract import PagedAttention, PagedLayout
from engine.kernels.torch.fp8_cache import as_bytes
from engine.kernels.triton.dequantize import from_e4m3, from_e5m2
from engine.kernels.triton.launch import MIN_DOT, card, cdiv, compile_only, launch, next_power_of_2, wait_for_inputs
from engine.kernels.triton.softmax import Tiles, advance_softmax, base_2_scale, start_softmax
from engine.kernels.triton.tuning import tuned

_SPLIT_UNIT = 64  # keys. A split holds a multiple of this, which every candidate's block divides.
_FIELDS = tl.constexpr(6)  # integers in a work item


class Splits(NamedTuple):
    """The decode kernel's launch settings."""

    keys: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor


_FOR_FLOAT32, _FOR_FLOAT32_DECODE = (Tiles(32, 32, 4, 1),), (Splits(32, 4, 1, 2),)
_FOR_DECODE = (
    *(Splits(32, 4, 2, 2), Splits(32, 4, 2, 6), Splits(32, 2, 4, 6), Splits(32, 4, 5, 4)),
    *(Splits(64, 4, 2, 2), Splits(64, 4, 2, 4), Splits(64, 4, 3, 4), Splits(64, 4, 5, 2)),
)
_FOR_PREFILL = (
    *(Tiles(64, 32, 4, 2), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 3), Tiles(128, 32, 8, 3)),
    *(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 5), Tiles(128, 128, 8, 2), Tiles(128, 128, 8, 3)),
)
_FOR_PREFILL_ON_SM_100 = (Tiles(64, 32, 8, 2), *_FOR_PREFILL[1:])  # on sm_100 the usual first one spills registers
# A head of 256 has twice the outputs to keep in registers, and twice the keys and values in shared memory.
_FOR_LARGE_FLOAT32, _FOR_LARGE_FLOAT32_DECODE = (Tiles(16, 16, 8, 1),), (Splits(16, 8, 1, 2),)
_FOR_LARGE_DECODE_ON_SM_75 = (Splits(32, 8, 2, 2), Splits(16, 8, 2, 2), Splits(16, 8, 2, 4))
_FOR_LARGE_PREFILL = (
    *(Tiles(64, 32, 8, 2), Tiles(64, 32, 4, 2), Tiles(64, 64, 4, 2), Tiles(64, 64, 8, 2)),
    *(Tiles(128, 16, 8, 2), Tiles(128, 32, 8, 2), Tiles(128, 32, 8, 3), Tiles(128, 64, 8, 2)),
)


def _candidates(capability: int, itemsize: int, size: int) -> tuple[tuple[Splits, ...], tuple[Tiles, ...]]:
    """The launch settings to choose from, for decode and for prefill."""
    if itemsize > 2:
        return (_FOR_LARGE_FLOAT32_DECODE, _FOR_LARGE_FLOAT32) if size > 128 else (_FOR_FLOAT32_DECODE, _FOR_FLOAT32)
    if size > 128:
        return _FOR_LARGE_DECODE_ON_SM_75 if 0 < capability < 80 else _FOR_DECODE, _FOR_LARGE_PREFILL
    return _FOR_DECODE, _FOR_PREFILL_ON_SM_100 if capability // 10 == 10 else _FOR_PREFILL


def paged(layout: PagedLayout) -> PagedAttention:
    sequences, table = len(layout.kv_lengths), layout.page_table
    lists: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # work lists, shared by all layers

    def work(items: int, unit: int, splits: int) -> tuple[Tensor, Tensor]:
        if made := lists.get((unit, splits)):
            return made
        made = table.new_empty(items, _FIELDS.value), table.new_empty(sequences, 2)
        where = (layout.query_starts, layout.kv_lengths, sequences)
        launch(_list_work_kernel, (items,), *made, *where, unit, splits, num_warps=1)
        if not compile_only.get():  # when only compiling, the list is never filled in
            lists[unit, splits] = made
        return made

    def attend(q: Tensor, key_pages: Tensor, value_pages: Tensor) -> Tensor:
        (tokens, heads, size), kv_heads, out = q.shape, key_pages.shape[2], q.new_empty(q.shape)
        common = (q, as_bytes(key_pages), as_bytes(value_pages), table, table.stride(0), base_2_scale(size))
        shape = _shape(q, key_pages)
        key = f"{q.dtype} {key_pages.dtype} {heads}/{kv_heads}x{size} {layout.page_size}"
        for_decode, for_prefill = _candidates(card(q.device).capability, q.element_size(), size)

        def decode(tiles: Splits) -> Tensor:
            splits = cdiv(tiles.programs * card(q.device).multiprocessors, kv_heads)
            listed, spans = work(splits + sequences, _SPLIT_UNIT, splits)
            parts = q.new_empty((len(listed), heads, size), dtype=torch.float32)
            log_sums = q.new_empty((len(listed), heads), dtype=torch.float32)
            launch(
                _decode_kernel, (kv_heads, len(listed)), *common, listed, parts, log_sums,
                ROWS=max(MIN_DOT, next_power_of_2(heads // kv_heads)), KEYS=tiles.keys, **shape,
                num_warps=tiles.warps, num_stages=tiles.stages,
            )  # fmt: skip
            where = (layout.query_starts, spans)
            launch(_merge_kernel, (sequences, heads), parts, log_sums, out, *where, heads, size, shape["CHANNELS"])
            return out

        def prefill(tiles: Tiles) -> Tensor:
            listed, _ = work(tokens // tiles.rows + layout.num_prefills, tiles.rows, 0)
            launch(
                _prefill_kernel, (heads, len(listed)), *common, listed, out, ROWS=tiles.rows, KEYS=tiles.keys, **shape,
                num_warps=tiles.warps, num_stages=tiles.stages,
            )  # fmt: skip
            return out

        if layout.num_decodes:
            tuned(f"decode {key}", for_decode, decode)
        if layout.num_prefills:
            tuned(f"prefill {key}", for_prefill, prefill)
        return out

    return attend


def _shape(q: Tensor, key_pages: Tensor) -> dict[str, Any]:
    _, page_size, kv_heads, size = key_pages.shape
    assert q.is_contiguous()
    return {
        "GROUP": q.shape[1] // kv_heads,
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "CHANNELS": max(MIN_DOT, next_power_of_2(size)),
        "PAGE": page_size,
        "CACHE": _CACHE_KINDS.get(key_pages.dtype, "wide"),
        "NATIVE_FP8": card(q.device).capability >= 89,
    }


_CACHE_KINDS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


# Triton recompiles a kernel when an argument is 1 or a multiple of 16, and these arguments vary from step to step.
@triton.jit(do_not_specialize=["query_starts", "kv_lengths", "sequences", "unit", "splits"])
def _list_work_kernel(work, spans, query_starts, kv_lengths, sequences, unit, splits, PDL: tl.constexpr):
    """One program for each item of work. An item that is not needed gets no keys.

    For decode, the keys of all one-query sequences are cut into about `splits` parts of the same split size, so a long
    sequence gets more programs. For prefill, `splits` is 0 and the queries are cut into tiles of `unit`.
    """
    wait_for_inputs(PDL)
    item, lanes = tl.program_id(0), tl.arange(0, 128)
    keys_to_split = 0
    for first in range(0, sequences, 128):
        queries, keys = _lengths(query_starts, kv_lengths, first + lanes, sequences)
        keys_to_split += tl.sum(tl.where(queries == 1, keys, 0))
    size = tl.where(splits > 0, tl.maximum(1, tl.cdiv(keys_to_split, tl.maximum(splits, 1) * unit)) * unit, unit)

    before, sequence, part, parts = 0, 0, 0, 0
    for first in range(0, sequences, 128):
        queries, keys = _lengths(query_starts, kv_lengths, first + lanes, sequences)
        counts = tl.cdiv(tl.where(splits > 0, tl.where(queries == 1, keys, 0), tl.where(queries > 1, queries, 0)), size)
        index = item - (before + tl.cumsum(counts) - counts)
        here = (index >= 0) & (index < counts)
        sequence += tl.sum(tl.where(here, first + lanes, 0))
        part += tl.sum(tl.where(here, index, 0))
        parts += tl.sum(tl.where(here, counts, 0))
        before += tl.sum(counts)

    first_query = tl.load(query_starts + sequence)
    work += item * _FIELDS
    tl.store(work, sequence)
    tl.store(work + 1, tl.where(parts > 0, tl.load(kv_lengths + sequence), 0))
    tl.store(work + 2, first_query)
    tl.store(work + 3, tl.load(query_starts + sequence + 1) - first_query)
    tl.store(work + 4, (parts - 1 - part) * size)  # from the end, since the last queries have the most keys
    tl.store(work + 5, size)
    if (parts > 0) & (part == 0):
        tl.store(spans + 2 * sequence, item)
        tl.store(spans + 2 * sequence + 1, parts)


@triton.jit
def _lengths(query_starts, kv_lengths, index, sequences):
    present = index < sequences
    queries = tl.load(query_starts + index + 1, present, 0) - tl.load(query_starts + index, present, 0)
    return queries, tl.load(kv_lengths + index, present, 0)


@triton.jit
def _read(pointers, present, like, CACHE: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Keys or values, in the dtype of `like`."""
    values = tl.load(pointers) if present is None else tl.load(pointers, present, 0)
    if CACHE == "e4m3":
        values = from_e4m3(values, NATIVE_FP8)
    elif CACHE == "e5m2":
        values = from_e5m2(values)
    return values.to(like.dtype)


@triton.jit
def _attend(
    q, visible, start, end, keys, values, pages, scale, best, total, out,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    CACHE: tl.constexpr, NATIVE_FP8: tl.constexpr,
):  # fmt: skip
    """Attend to the keys from `start`, a multiple of KEYS, to `end`. Row r sees those below visible[r].

    If `visible` is None, every row sees them all, and `end` is a multiple of KEYS too.
    """
    channels = tl.arange(0, CHANNELS)[None, :]
    for first in range(start, end, KEYS):
        index = first + tl.arange(0, KEYS)
        if KEYS <= PAGE:
            slots = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + index % PAGE
        else:
            slots = tl.load(pages + index // PAGE, index < end, 0).to(tl.int64) * PAGE + index % PAGE
        at = slots[:, None] * (KV_HEADS * SIZE) + channels
        present = None
        if visible is not None:
            present = (index < end)[:, None] & (channels < SIZE)
        elif CHANNELS > SIZE:
            present = channels < SIZE
        scores = tl.dot(q, tl.trans(_read(keys + at, present, q, CACHE, NATIVE_FP8)), input_precision="ieee")
        if visible is not None:
            scores = tl.where(index[None, :] < visible, scores, float("-inf"))
        weights, rescale, best, total = advance_softmax(scores, scale, best, total)
        v = _read(values + at, present, q, CACHE, NATIVE_FP8)
        out = tl.dot(weights.to(q.dtype), v, out * rescale, input_precision="ieee")
    return best, total, out


@triton.jit(do_not_specialize=["page_table", "table_width"])
def _decode_kernel(
    queries, key_pages, value_pages, page_table, table_width, scale, work, parts, log_sums,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CACHE: tl.constexpr, NATIVE_FP8: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each KV head and each split of a sequence's keys. Its rows are that KV head's query heads."""
    wait_for_inputs(PDL)
    kv_head, item = tl.program_id(0), tl.program_id(1)
    work += item * _FIELDS
    sequence, length, token = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    start, size = tl.multiple_of(tl.load(work + 4), KEYS), tl.load(work + 5)
    if length > 0:
        end = tl.minimum(start + size, length)
        rows, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)[None, :]
        heads, inside = kv_head * GROUP + rows, (rows < GROUP)[:, None] & (channels < SIZE)
        q = tl.load(queries + (token * KV_HEADS * GROUP + heads)[:, None] * SIZE + channels, inside, 0.0)
        best, total = start_softmax(ROWS)
        best, total, out = _attend(
            q, end, start, end, key_pages + kv_head * SIZE, value_pages + kv_head * SIZE,
            page_table + sequence * table_width, scale, best, total, tl.zeros([ROWS, CHANNELS], tl.float32),
            KV_HEADS, SIZE, CHANNELS, PAGE, KEYS, CACHE, NATIVE_FP8,
        )  # fmt: skip
        at = item * KV_HEADS * GROUP + heads
        tl.store(parts + at[:, None] * SIZE + channels, out / total[:, None], inside)
        tl.store(log_sums + at, best + tl.log2(total), rows < GROUP)


@triton.jit(do_not_specialize=["query_starts"])
def _merge_kernel(
    parts, log_sums, out, query_starts, spans,
    HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each sequence and head: it merges the splits' outputs, weighted by their softmax sums."""
    wait_for_inputs(PDL)
    sequence, head = tl.program_id(0), tl.program_id(1)
    token, following = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    first, count = tl.load(spans + 2 * sequence), tl.load(spans + 2 * sequence + 1)
    if following == token + 1:
        channels = tl.arange(0, CHANNELS)
        best, total, merged = -1e30, 0.0, tl.zeros([CHANNELS], tl.float32)
        for done in range(0, count, 32):
            splits = done + tl.arange(0, 32)
            at = (first + splits) * HEADS + head
            log_sum = tl.load(log_sums + at, splits < count, float("-inf"))
            outputs = tl.load(parts + at[:, None] * SIZE + channels, (splits < count)[:, None] & (channels < SIZE), 0.0)
            new_best = tl.maximum(best, tl.max(log_sum))
            weights, rescale = tl.exp2(log_sum - new_best), tl.exp2(best - new_best)
            merged = merged * rescale + tl.sum(outputs * weights[:, None], 0)
            best, total = new_best, total * rescale + tl.sum(weights)
        tl.store(
            out + (token * HEADS + head) * SIZE + channels, (merged / total).to(out.dtype.element_ty), channels < SIZE
        )


@triton.jit(do_not_specialize=["page_table", "table_width"])
def _prefill_kernel(
    queries, key_pages, value_pages, page_table, table_width, scale, work, result,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CACHE: tl.constexpr, NATIVE_FP8: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each head and each tile of a sequence's queries."""
    wait_for_inputs(PDL)
    head = tl.program_id(0)
    work += tl.program_id(1) * _FIELDS
    sequence, length, first_token = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    count, first_row = tl.load(work + 3), tl.load(work + 4)
    if length > 0:
        past, rows, channels = length - count, first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, CHANNELS)[None, :]
        at = ((first_token + rows).to(tl.int64) * (KV_HEADS * GROUP) + head) * SIZE + channels
        inside = (rows < count) & (channels < SIZE)
        q = tl.load(queries + at, inside, 0.0)
        keys, values = key_pages + head // GROUP * SIZE, value_pages + head // GROUP * SIZE
        pages = page_table + sequence * table_width
        seen_by_all = (past + first_row + 1) // KEYS * KEYS
        best, total = start_softmax(ROWS)
        best, total, out = _attend(
            q, None, 0, seen_by_all, keys, values, pages, scale, best, total, tl.zeros([ROWS, CHANNELS], tl.float32),
            KV_HEADS, SIZE, CHANNELS, PAGE, KEYS, CACHE, NATIVE_FP8,
        )  # fmt: skip
        best, total, out = _attend(
            q, past + rows + 1, seen_by_all, past + tl.minimum(first_row + ROWS, count), keys, values, pages,
            scale, best, total, out, KV_HEADS, SIZE, CHANNELS, PAGE, KEYS, CACHE, NATIVE_FP8,
        )  # fmt: skip
        tl.store(result + at, (out / total[:, None]).to(q.dtype), inside)

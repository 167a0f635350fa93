"""A fused MoE layer that never syncs with the host: routing, two grouped matmuls, and the weighted sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.triton.elementwise import silu_mul
from engine.kernels.triton.launch import cdiv, launch, next_power_of_2, wait_for_inputs
from engine.kernels.triton.matmul import Routes, block_rows, matmul
from engine.kernels.triton.weights import Weight

_SORTED_AT_ONCE = 2048
_SUMMED_AT_ONCE = 1024


def experts(gate_up: Weight, down: Weight, per_token: int, x: Tensor, router_logits: Tensor) -> Tensor:
    """Returns [T, hidden]: the outputs of each token's top `per_token` experts, weighted by their softmax."""
    shares, routes = _route(router_logits, per_token)
    hidden = silu_mul(matmul(gate_up, gate_up.in_order(x), routes=routes))
    outputs, out = matmul(down, down.in_order(hidden), routes=routes), torch.empty_like(x)
    grid = (len(x), cdiv(x.shape[1], _SUMMED_AT_ONCE))
    launch(_weighted_sum_kernel, grid, outputs, shares, out, per_token, x.shape[1], _SUMMED_AT_ONCE)
    return out


def _route(logits: Tensor, per_token: int) -> tuple[Tensor, Routes]:
    (tokens, count), num_pairs = logits.shape, len(logits) * per_token
    rows, lanes = block_rows(cdiv(num_pairs, count), logits.dtype), next_power_of_2(count)
    # With this few (token, expert) pairs, two rarely share an expert. Giving each its own block avoids the sort.
    unsorted = 4 * num_pairs <= count
    blocks = num_pairs if unsorted else min(num_pairs, num_pairs // rows + count)
    shares = logits.new_empty(num_pairs, dtype=torch.float32)
    chosen, pairs = logits.new_empty(num_pairs, dtype=torch.int32), logits.new_empty((blocks, rows), dtype=torch.int32)
    launch(
        _top_k_kernel, (tokens,), logits, chosen, shares, pairs if unsorted else None,
        count, per_token, rows if unsorted else 0, lanes, next_power_of_2(per_token), num_warps=1,
    )  # fmt: skip
    if unsorted:
        return shares, Routes(pairs, chosen, count, num_pairs, sorted=False)
    of_block = chosen.new_empty(blocks)
    launch(_sort_kernel, (count,), chosen, pairs, of_block, num_pairs, blocks, rows, lanes, _SORTED_AT_ONCE)
    return shares, Routes(pairs, of_block, count, num_pairs, sorted=True)


@triton.jit
def _top_k_kernel(
    logits, chosen, shares, pairs, EXPERTS: tl.constexpr, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, CHOICES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each token."""
    wait_for_inputs(PDL)
    token, lanes, choices = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, CHOICES)
    scores = tl.load(logits + token * EXPERTS + lanes, lanes < EXPERTS, 0.0).to(tl.float32)
    # Each sort key is the score's bits, mapped so that integer order matches float order, followed by the expert. So
    # the keys are distinct, and even a row of NaN chooses experts that exist.
    bits = scores.to(tl.int32, bitcast=True)
    keys = (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32) + (LANES - 1 - lanes)
    top = tl.topk(tl.where(lanes < EXPERTS, keys, -(2**63)), CHOICES)
    bits, used = (top >> 32).to(tl.int32), choices < PER_TOKEN
    best = tl.where(used, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True), float("-inf"))
    weights, own = tl.exp(best - tl.max(best)), token * PER_TOKEN + choices
    tl.store(chosen + own, LANES - 1 - (top & (LANES - 1)).to(tl.int32), used)
    tl.store(shares + own, weights / tl.sum(weights), used)
    if pairs is not None:
        rows = tl.arange(0, ROWS)[None, :]
        tl.store(pairs + own[:, None] * ROWS + rows, tl.where(rows == 0, own[:, None], -1), used[:, None])


@triton.jit(do_not_specialize=["num_pairs", "blocks"])
def _sort_kernel(
    chosen, pairs, of_block, num_pairs, blocks,
    ROWS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each expert: it finds where its blocks begin, and lists its pairs there."""
    wait_for_inputs(PDL)
    expert, lanes, counts = tl.program_id(0), tl.arange(0, LANES), tl.zeros([LANES], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        index = first + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(chosen + index, index < num_pairs, 0), LANES, mask=index < num_pairs)
    first_block = tl.sum(tl.where(lanes < expert, tl.cdiv(counts, ROWS), 0))
    end = first_block * ROWS
    for first in range(0, num_pairs, BLOCK):
        index = first + tl.arange(0, BLOCK)
        own = (tl.load(chosen + index, index < num_pairs, -1) == expert).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(own) - 1, index, own > 0)
        end += tl.sum(own)
    end_block = tl.cdiv(end, ROWS)
    tl.store(pairs + end + tl.arange(0, ROWS), -1, end + tl.arange(0, ROWS) < end_block * ROWS)
    last = tl.where(expert == tl.num_programs(0) - 1, blocks, end_block)  # the last also marks the unused blocks
    for first in range(first_block, last, 128):
        index = first + tl.arange(0, 128)
        tl.store(of_block + index, tl.where(index < end_block, expert, -1), index < last)


@triton.jit
def _weighted_sum_kernel(
    outputs, shares, out, PER_TOKEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    wait_for_inputs(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + choice
        total += tl.load(outputs + pair * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32) * tl.load(shares + pair)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)

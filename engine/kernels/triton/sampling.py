"""Sampling in one kernel, with no sort. `engine.kernels.torch.sampling` says what it must compute."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.contract import NOT_FINITE, SamplingRows
from engine.kernels.torch.sampling import BLOCK
from engine.kernels.transfer import upload
from engine.kernels.triton.launch import cdiv, launch, next_power_of_2, wait_for_inputs

_BLOCK, _NOT_FINITE = tl.constexpr(BLOCK), tl.constexpr(NOT_FINITE)
_MOST_AT_ONCE = 8192


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    assert logits.is_contiguous()
    count, vocab = logits.shape
    params = upload(rows.view(np.int64), logits.device)  # five integers a row, of which the first holds two floats
    at_once = max(_BLOCK.value, min(_MOST_AT_ONCE, next_power_of_2(vocab)))
    blocks = next_power_of_2(cdiv(vocab, at_once) * at_once // _BLOCK.value)
    tokens, scratch = params.new_empty(count), logits.new_empty((count, blocks), dtype=torch.float32)
    launch(_sample_kernel, (count,), logits, params, tokens, scratch, vocab, at_once, blocks, num_warps=16)
    return tokens


@triton.jit
def _sample_kernel(
    logits,
    settings,
    tokens,
    scratch,
    VOCAB: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
):
    """One program for each row."""
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    settings += 5 * row
    floats, top_k = tl.load(settings), tl.load(settings + 1)
    min_p = tl.load(settings + 4).to(tl.float64, bitcast=True).to(tl.float32)
    temperature = floats.to(tl.int32).to(tl.float32, bitcast=True)
    top_p = (floats >> 32).to(tl.int32).to(tl.float32, bitcast=True)

    token, highest, lowest = _extremes(logits, VOCAB, AT_ONCE)
    if tl.abs(highest) == float("inf"):
        token = _NOT_FINITE
    elif temperature > 0:
        if min_p > 0:
            pivot = tl.minimum(highest + temperature * tl.log(min_p), highest)
            _, _, lowest, _ = _weigh(logits, pivot, highest, 0.0, False, VOCAB, AT_ONCE)
        if (top_k > 0) & (top_k < VOCAB):
            lowest = _threshold(logits, lowest, highest, top_k.to(tl.float32), highest, 0.0, VOCAB, AT_ONCE)
        if top_p < 1:
            count, mass, _, _ = _weigh(logits, lowest, highest, 1 / temperature, True, VOCAB, AT_ONCE)
            if top_k > 0:  # ties with the last of the top k are kept, but add nothing to their mass
                mass -= tl.maximum(count - top_k, 0) * tl.exp((lowest - highest) / temperature)
            lowest = _threshold(logits, lowest, highest, top_p * mass, highest, 1 / temperature, VOCAB, AT_ONCE)
        key = _mix(_mix(tl.load(settings + 2).to(tl.uint64)) ^ tl.load(settings + 3).to(tl.uint64))
        token = _gumbel_max(logits, scratch + row * BLOCKS, lowest, highest, temperature, key, VOCAB, AT_ONCE, BLOCKS)
    tl.store(tokens + row, token)


@triton.jit
def _load(logits, index, VOCAB: tl.constexpr):
    return tl.load(logits + index, index < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def _extremes(logits, VOCAB: tl.constexpr, AT_ONCE: tl.constexpr):
    """Returns the argmax, the maximum and the lowest finite logit. NaN counts as infinity, and the first tie wins."""
    lanes = tl.arange(0, AT_ONCE)
    highest, lowest = tl.full([AT_ONCE], float("-inf"), tl.float32), tl.full([AT_ONCE], float("inf"), tl.float32)
    where = lanes
    for first in tl.range(0, VOCAB, AT_ONCE, num_stages=2):
        x = _load(logits, first + lanes, VOCAB)
        x = tl.where(x == x, x, float("inf"))
        where = tl.where(x > highest, first + lanes, where)
        highest, lowest = tl.maximum(highest, x), tl.where(x > float("-inf"), tl.minimum(lowest, x), lowest)
    top = tl.max(highest)
    return tl.min(tl.where(highest == top, where, VOCAB)), top, tl.min(lowest)


@triton.jit
def _weigh(logits, pivot, highest, slope, COUNT: tl.constexpr, VOCAB: tl.constexpr, AT_ONCE: tl.constexpr):
    """Returns the count, mass and minimum of the logits at or above `pivot`, and the maximum of those below it.

    A logit's mass is exp(slope * (logit - highest)), so with a slope of 0 the mass is a count.
    """
    count, mass = tl.zeros([AT_ONCE], tl.float32), tl.zeros([AT_ONCE], tl.float32)
    above, below = tl.full([AT_ONCE], float("inf"), tl.float32), tl.full([AT_ONCE], float("-inf"), tl.float32)
    for first in tl.range(0, VOCAB, AT_ONCE, num_stages=2):
        x = _load(logits, first + tl.arange(0, AT_ONCE), VOCAB)
        kept = x >= pivot
        mass += tl.where(kept, tl.exp((tl.maximum(x, pivot) - highest) * slope), 0.0)
        if COUNT:
            count += kept.to(tl.float32)
        else:
            above, below = tl.where(kept, tl.minimum(above, x), above), tl.where(kept, below, tl.maximum(below, x))
    return tl.sum(count), tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _threshold(logits, low, high, wanted, highest, slope, VOCAB: tl.constexpr, AT_ONCE: tl.constexpr):
    """Bisect for the highest logit such that the logits at or above it have a mass of at least `wanted`.

    Both bounds are always values of the row, so the search ends as soon as no other value lies between them.
    """
    while low < high:
        middle = 0.5 * low + 0.5 * high
        _, mass, above, below = _weigh(
            logits, tl.where(middle > low, middle, high), highest, slope, False, VOCAB, AT_ONCE
        )
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _gumbel_max(
    logits, scratch, lowest, highest, temperature, key, VOCAB: tl.constexpr, AT_ONCE: tl.constexpr, BLOCKS: tl.constexpr
):
    lanes, blocks = tl.arange(0, _BLOCK), tl.arange(0, BLOCKS)
    for first in tl.range(0, VOCAB, AT_ONCE, num_stages=2):
        some = first // _BLOCK + tl.arange(0, AT_ONCE // _BLOCK)
        x = _load(logits, some[:, None] * _BLOCK + lanes[None, :], VOCAB)
        tl.store(scratch + some, tl.sum(tl.where(x >= lowest, tl.exp((x - highest) / temperature), 0.0), 1))
    tl.debug_barrier()
    masses = tl.load(scratch + blocks, blocks * _BLOCK < VOCAB, 0.0)
    block = tl.argmax(tl.log(masses) + _gumbel(key, blocks + _BLOCK), 0)
    x = _load(logits, block * _BLOCK + lanes, VOCAB)
    scores = tl.where(x >= lowest, (x - highest) / temperature + _gumbel(key, lanes), float("-inf"))
    return block * _BLOCK + tl.argmax(scores, 0)


@triton.jit
def _gumbel(key, index):
    bits = _mix(key + index.to(tl.uint64) * 0x9E3779B97F4A7C15)
    return -tl.log(-tl.log(((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52)).to(tl.float32)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)

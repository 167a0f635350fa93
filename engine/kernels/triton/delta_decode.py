"""Gated DeltaNet one token at a time. One launch reads each state once, and writes it once for each token."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.contract import DeltaWeights, GatedDelta, StateLayout
from engine.kernels.triton.delta_parts import (
    CONTINUED,
    LAYOUT_ARGUMENTS,
    advance_ring,
    end_of_run,
    gates,
    load_past,
    sizes,
)
from engine.kernels.triton.launch import launch, next_power_of_2, wait_for_inputs

# Two such programs fit a multiprocessor's registers. With more warps than the convolution has taps, the compiler keeps
# the state in two layouts, and only one fits.
_WARPS = 4


def delta_decode(layout: StateLayout) -> GatedDelta:
    """It computes the runs whose chunks all have one token, and leaves the other rows of its output unwritten."""
    chunks = len(layout.sources)

    @cache
    def arrivals(key_heads: int) -> Tensor:
        return layout.sources.new_zeros(chunks * key_heads, dtype=torch.int32)

    def run(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, conv_states: Tensor, states: Tensor) -> Tensor:
        assert qkvz.stride(1) == ba.stride(1) == 1
        assert weights.conv.is_contiguous()
        shape, width = sizes(conv_states, states), len(weights.conv)
        out = qkvz.new_empty(len(qkvz), shape["HEADS"] * shape["VALUE_SIZE"])
        launch(
            _delta_decode_kernel, (shape["HEADS"], chunks),
            qkvz, ba, *weights, conv_states, states, out, arrivals(shape["KEY_HEADS"]), *layout, chunks,
            qkvz.stride(0), ba.stride(0), width, next_power_of_2(width), **shape, num_warps=_WARPS,
        )  # fmt: skip
        return out

    return run


@triton.jit
def _convolve(
    past, inputs, seen, conv, conv_states, target, channels, inside,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    ring, tap = advance_ring(past, inputs, seen, conv_states, target, channels, inside, STRIDE, CHANNELS, WIDTH, TAPS)
    mixed = tl.sum(ring * tl.load(conv + tap * CHANNELS + channels[None, :], inside[None, :], 0.0), 0)
    return mixed / (1.0 + tl.exp(-mixed))


@triton.jit(do_not_specialize=LAYOUT_ARGUMENTS)
def _delta_decode_kernel(
    qkvz, ba, conv, rate, dt_bias, norm, eps, conv_states, states, out, arrivals,
    query_starts, sources, targets, chunks,
    STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each value head and each chunk. That of a run's first chunk does the whole run."""
    wait_for_inputs(PDL)
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    head, chunk = tl.program_id(0), tl.program_id(1)
    source, first, end = tl.load(sources + chunk), tl.load(query_starts + chunk), end_of_run(sources, chunk, chunks)
    if (source == CONTINUED) | (tl.load(query_starts + end) - first != end - chunk):
        return

    keys, values = tl.arange(0, KEYS), tl.arange(0, VALUES)
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    q_at = head // GROUP * KEY_SIZE + keys
    k_at, v_at = q_at + KEY_HEADS * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + values
    q_past = load_past(conv_states, source, q_at, is_key, CHANNELS, WIDTH, TAPS)
    k_past = load_past(conv_states, source, k_at, is_key, CHANNELS, WIDTH, TAPS)
    v_past = load_past(conv_states, source, v_at, is_value, CHANNELS, WIDTH, TAPS)
    states += (head * KEY_SIZE + keys[:, None]) * VALUE_SIZE + values[None, :]
    SLOT: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    inside = is_key[:, None] & is_value[None, :]
    state = tl.load(states + source.to(tl.int64) * SLOT, inside & (source >= 0), 0.0)

    # All the value heads of a group read their key head's convolution state, so the last to have read it writes it.
    tl.debug_barrier()
    last = True
    if GROUP > 1:
        last = tl.atomic_add(arrivals + chunk * KEY_HEADS + head // GROUP, 1, sem="acq_rel") % GROUP == GROUP - 1

    inputs = qkvz + first.to(tl.int64) * STRIDE
    for index in range(end - chunk):
        row, target, seen = first.to(tl.int64) + index, tl.load(targets + chunk + index), index + 1
        shared = tl.where(last, target, -1)
        k = _convolve(k_past, inputs, seen, conv, conv_states, shared, k_at, is_key, STRIDE, CHANNELS, WIDTH, TAPS)
        v = _convolve(v_past, inputs, seen, conv, conv_states, target, v_at, is_value, STRIDE, CHANNELS, WIDTH, TAPS)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        beta, log_decay = gates(ba + row * BA_STRIDE, rate, dt_bias, head, True, HEADS)
        state *= tl.exp(log_decay)
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(states + target.to(tl.int64) * SLOT, state, inside & (target >= 0))

        q = _convolve(q_past, inputs, seen, conv, conv_states, shared, q_at, is_key, STRIDE, CHANNELS, WIDTH, TAPS)
        read = tl.sum(state * q[:, None], 0) * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
        z = tl.load(qkvz + row * STRIDE + CHANNELS + head * VALUE_SIZE + values, is_value, 0.0).to(tl.float32)
        read *= tl.rsqrt(tl.sum(read * read) / VALUE_SIZE + eps) * tl.load(norm + values, is_value, 0.0)
        tl.store(out + (row * HEADS + head) * VALUE_SIZE + values, read * z / (1.0 + tl.exp(-z)), is_value)

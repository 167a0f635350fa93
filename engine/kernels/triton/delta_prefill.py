"""Gated DeltaNet over chunks of any length, in the blocked form of arXiv:2412.06464.

Runs of one-token chunks go to the decode kernel. The chunks of the other runs are cut into blocks, which a small kernel
lists once a step. The convolution, each block's triangular system and the norm are parallel over blocks. Only the scan,
which carries the state from block to block, is serial. It also computes the outputs, so no state is stored for a block
and all scratch memory is in proportion to the tokens.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.contract import DeltaWeights, GatedDelta, StateLayout
from engine.kernels.triton.delta_decode import delta_decode
from engine.kernels.triton.delta_parts import (
    CONTINUED,
    LAYOUT_ARGUMENTS,
    advance_ring,
    end_of_run,
    gates,
    load_past,
    sizes,
)
from engine.kernels.triton.launch import card, cdiv, launch, next_power_of_2, wait_for_inputs
from engine.kernels.triton.tuning import tuned

# The grids are sized for this many long chunks, since most chunks of a step are decodes. With more, programs loop.
_USUAL_PREFILLS = 8
_FIELDS = tl.constexpr(4)  # integers for a block: its first row, its end, and its run's first row and source


class Slices(NamedTuple):
    """The scan's launch settings."""

    values: int  # of a head's value channels, for each program
    warps: int
    stages: int


_FOR_SCAN = (Slices(32, 8, 2), Slices(16, 8, 2), Slices(32, 8, 3), Slices(64, 8, 2), Slices(64, 4, 2), Slices(64, 4, 3))


def _settings(capability: int, itemsize: int) -> tuple[int, int, tuple[Slices, ...]]:
    """The tokens in a block, the warps that solve one, and the candidates for the scan."""
    if itemsize > 2 or 0 < capability < 80:  # without tensor cores, larger tiles spill registers
        return 16, 8, (Slices(16, 8, 1),)
    # On these cards a product of 64 rows goes through tensor memory, where Triton before 3.8 has a race if a loop feeds
    # a product its own result (triton-lang/triton#10590).
    if capability // 10 in (10, 11):
        return 32, 4, tuple(slices for slices in _FOR_SCAN if slices.values < 64)
    return 64, 4, _FOR_SCAN


def delta_prefill(layout: StateLayout) -> GatedDelta:
    chunks, decode = len(layout.sources), delta_decode(layout)

    @cache
    def work(tokens: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
        """The numbers of long runs and of their blocks, each such run's first chunk, and the blocks."""
        counts, runs = layout.sources.new_zeros(2), layout.sources.new_empty(chunks)
        blocks = layout.sources.new_empty(tokens // block + chunks, _FIELDS.value)
        launch(_list_blocks_kernel, (chunks,), counts, runs, blocks, *layout, chunks, block, num_warps=1)
        return counts, runs, blocks

    def run(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, conv_states: Tensor, states: Tensor) -> Tensor:
        out, shape = decode(qkvz, ba, weights, conv_states, states), sizes(conv_states, states)
        tokens, (width, channels), heads = len(qkvz), weights.conv.shape, shape["HEADS"]
        block, warps, candidates = _settings(card(qkvz.device).capability, qkvz.element_size())
        prefills = min(chunks, _USUAL_PREFILLS)
        (counts, runs, blocks), programs = work(tokens, block), tokens // block + prefills

        mixed, solved = qkvz.new_empty(tokens, channels), qkvz.new_empty(tokens, heads, 2, block)
        decays = qkvz.new_empty((tokens, heads), dtype=torch.float32)
        launch(
            _delta_conv_kernel, (programs, 2 * shape["KEY_HEADS"] + heads),
            qkvz, weights.conv, conv_states, mixed, counts, blocks, qkvz.stride(0), width, block, **shape, num_warps=8,
        )  # fmt: skip
        launch(
            _delta_solve_kernel, (len(blocks), heads), mixed, ba, weights.rate, weights.dt_bias, solved, decays,
            counts, blocks, ba.stride(0), block, block.bit_length() - 1, **shape, num_warps=warps,
        )  # fmt: skip

        def scan(slices: Slices) -> Tensor:
            """It can be tuned only on runs that do not overwrite the slots that they read."""
            values = min(slices.values, shape["VALUES"])
            parts = heads * cdiv(shape["VALUE_SIZE"], values)
            launch(
                _delta_scan_kernel, (parts, prefills),
                mixed, solved, decays, qkvz, conv_states, states, out, counts, runs, *layout, chunks,
                qkvz.stride(0), width, next_power_of_2(width), next_power_of_2(cdiv(channels, parts)), block,
                **shape | {"VALUES": values}, num_warps=slices.warps, num_stages=slices.stages,
            )  # fmt: skip
            return out

        tuned(f"delta {qkvz.dtype} {channels} {'x'.join(map(str, states.shape[1:]))}", candidates, scan)
        launch(
            _delta_norm_kernel, (programs, heads), out, qkvz, weights.norm, weights.eps, counts, blocks,
            qkvz.stride(0), block, **shape, num_warps=8,
        )  # fmt: skip
        return out

    return run


@triton.jit(do_not_specialize=LAYOUT_ARGUMENTS)
def _list_blocks_kernel(
    counts, runs, blocks, query_starts, sources, targets, chunks, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """One program for each chunk. That of a long run's first chunk lists the run. No result depends on the order."""
    wait_for_inputs(PDL)
    chunk = tl.program_id(0)
    source, first, end = tl.load(sources + chunk), tl.load(query_starts + chunk), end_of_run(sources, chunk, chunks)
    if (source != CONTINUED) & (tl.load(query_starts + end) - first > end - chunk):
        tl.store(runs + tl.atomic_add(counts, 1), chunk)
        for each in range(chunk, end):
            start, stop = tl.load(query_starts + each), tl.load(query_starts + each + 1)
            entry = blocks + tl.atomic_add(counts + 1, (stop - start + BLOCK - 1) // BLOCK) * _FIELDS
            for row in range(start, stop, BLOCK):
                tl.store(entry, row)
                tl.store(entry + 1, stop)
                tl.store(entry + 2, first)
                tl.store(entry + 3, source)
                entry += _FIELDS


@triton.jit
def _delta_conv_kernel(
    qkvz, conv, conv_states, mixed, counts, blocks, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each block and each query, key or value head. Queries and keys come out at unit length."""
    wait_for_inputs(PDL)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    LANES: tl.constexpr = KEYS if KEYS > VALUES else VALUES
    head, lanes = tl.program_id(1), tl.arange(0, LANES)[None, :]
    is_value = head >= 2 * KEY_HEADS
    channels = head * KEY_SIZE + tl.maximum(head - 2 * KEY_HEADS, 0) * (VALUE_SIZE - KEY_SIZE) + lanes
    used = lanes < tl.where(is_value, VALUE_SIZE, KEY_SIZE)
    for item in range(tl.program_id(0), tl.load(counts + 1), tl.num_programs(0)):
        entry = blocks + item * _FIELDS
        start, stop, first, source = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        past = conv_states + (source.to(tl.int64) + 1) * (WIDTH - 1) * CHANNELS + channels  # just after the newest
        for top in range(start, tl.minimum(start + BLOCK, stop), 16):
            rows = (top + tl.arange(0, 16)[:, None]).to(tl.int64)
            inside, total = (rows < stop) & used, tl.zeros([16, LANES], tl.float32)
            for age in tl.static_range(WIDTH):
                x = tl.load(qkvz + (rows - age) * STRIDE + channels, inside & (rows - age >= first), 0.0).to(tl.float32)
                if age > 0:
                    x += tl.load(past + (rows - age - first) * CHANNELS, used & (rows - age < first) & (source >= 0), 0)
                total += x * tl.load(conv + (WIDTH - 1 - age) * CHANNELS + channels, used, 0.0)
            total /= 1.0 + tl.exp(-total)
            total *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(total * total, 1) + 1e-6))[:, None]
            tl.store(mixed + rows * CHANNELS + channels, total, inside)


@triton.jit
def _delta_solve_kernel(
    mixed, ba, rate, dt_bias, solved, decays, counts, blocks,
    BA_STRIDE: tl.constexpr, BLOCK: tl.constexpr, LEVELS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each block and value head. It computes all that does not depend on the state.

    That is the summed log decay at each token, the matrix that turns the tokens' errors into their writes, and the
    matrix that says how much of each write each query reads.
    """
    wait_for_inputs(PDL)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    # The inverse's entries are at most 1, so float16 holds them, and with more precision than bfloat16.
    FACTOR: tl.constexpr = tl.float32 if mixed.dtype.element_ty == tl.float32 else tl.float16
    head, keys, tokens = tl.program_id(1), tl.arange(0, KEYS)[None, :], tl.arange(0, BLOCK)
    i, j = tokens[:, None], tokens[None, :]
    item = tl.program_id(0)
    if item >= tl.load(counts + 1):  # a loop over blocks, as in the other kernels, would spill registers
        return
    rows = tl.load(blocks + item * _FIELDS).to(tl.int64) + tokens
    present = rows < tl.load(blocks + item * _FIELDS + 1)
    beta, log_decay = gates(ba + rows * BA_STRIDE, rate, dt_bias, head, present, HEADS)
    total = tl.cumsum(log_decay)
    tl.store(decays + rows * HEADS + head, total, present)
    between = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))

    q_at = mixed + rows[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
    inside = present[:, None] & (keys < KEY_SIZE)
    q, k = tl.load(q_at, inside, 0.0), tl.load(q_at + KEY_HEADS * KEY_SIZE, inside, 0.0)
    result = solved + (rows[:, None] * HEADS + head) * (2 * BLOCK) + j
    tl.store(result + BLOCK, between * tl.dot(q, tl.trans(k), input_precision="ieee"), present[:, None])
    system = tl.where(i > j, beta[:, None] * between * tl.dot(k, tl.trans(k), input_precision="ieee"), 0.0)
    system = system.to(FACTOR)

    # Invert I + system. Each level joins pairs of inverted diagonal blocks into inverted blocks of twice the size.
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -system, 0.0)).to(FACTOR)
    for level in range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, system, 0.0).to(FACTOR)
        half = tl.dot(inverse, corners, input_precision="ieee").to(FACTOR)
        inverse -= tl.dot(half, inverse, input_precision="ieee").to(FACTOR)
    tl.store(result, inverse * beta[None, :], present[:, None])


@triton.jit(do_not_specialize=LAYOUT_ARGUMENTS)
def _delta_scan_kernel(
    mixed, solved, decays, qkvz, conv_states, states, out, counts, runs, query_starts, sources, targets, chunks,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, SHARE: tl.constexpr, BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each slice of a head's value channels and each run. It also saves SHARE of the conv's channels.

    All is transposed, so that each product's result is the left operand of the next, which can stay in registers.
    """
    wait_for_inputs(PDL)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    SLOT: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    SLICES: tl.constexpr = (VALUE_SIZE + VALUES - 1) // VALUES
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    head, values = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * VALUES + tl.arange(0, VALUES)[:, None]
    keys, tokens = tl.arange(0, KEYS)[None, :], tl.arange(0, BLOCK)
    for item in tl.range(tl.program_id(1), tl.load(counts), tl.num_programs(1), disable_licm=True):
        first_chunk = tl.load(runs + item)
        source, first = tl.load(sources + first_chunk), tl.load(query_starts + first_chunk)
        end = end_of_run(sources, first_chunk, chunks)

        channels, inputs = tl.program_id(0) * SHARE + tl.arange(0, SHARE), qkvz + first.to(tl.int64) * STRIDE
        past = load_past(conv_states, source, channels, channels < CHANNELS, CHANNELS, WIDTH, TAPS)
        tl.debug_barrier()
        for chunk in range(first_chunk, end):
            seen, target = tl.load(query_starts + chunk + 1) - first, tl.load(targets + chunk)
            advance_ring(
                past, inputs, seen, conv_states, target, channels, channels < CHANNELS, STRIDE, CHANNELS, WIDTH, TAPS
            )

        state_at, in_state = (head * KEY_SIZE + keys) * VALUE_SIZE + values, (values < VALUE_SIZE) & (keys < KEY_SIZE)
        state = tl.load(states + source.to(tl.int64) * SLOT + state_at, in_state & (source >= 0), 0.0)
        for chunk in tl.range(first_chunk, end, disable_licm=True):
            stop = tl.load(query_starts + chunk + 1)
            for start in range(tl.load(query_starts + chunk), stop, BLOCK):
                row, present = tl.cast(start, tl.int64), tokens < stop - start
                q_at = tokens[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
                v_at = tokens[None, :] * CHANNELS + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + values
                solved_at = (tokens[:, None] * HEADS + head) * (2 * BLOCK) + tokens[None, :]
                in_keys, in_values = present[:, None] & (keys < KEY_SIZE), present[None, :] & (values < VALUE_SIZE)
                q = tl.load(mixed + row * CHANNELS + q_at, in_keys, 0.0)
                k = tl.load(mixed + row * CHANNELS + KEY_HEADS * KEY_SIZE + q_at, in_keys, 0.0)
                v = tl.load(mixed + row * CHANNELS + v_at, in_values, 0.0)
                to_writes = tl.load(solved + row * (HEADS * 2 * BLOCK) + solved_at, present[:, None], 0.0)
                to_reads = tl.load(solved + row * (HEADS * 2 * BLOCK) + BLOCK + solved_at, present[:, None], 0.0)
                total = tl.load(decays + (row + tokens) * HEADS + head, present, 0.0)[None, :]
                at_end = tl.load(decays + (row + tl.minimum(BLOCK, stop - start) - 1) * HEADS + head)

                rounded, kept = state.to(DTYPE), tl.exp(total)
                errors = v - kept * tl.dot(rounded, tl.trans(k), input_precision="ieee")
                writes = tl.dot(errors.to(DTYPE), tl.trans(to_writes), input_precision="ieee")
                left = (writes * tl.exp(at_end - total)).to(DTYPE)
                read = kept * tl.dot(rounded, tl.trans(q), input_precision="ieee")
                read = tl.dot(writes.to(DTYPE), tl.trans(to_reads), read, input_precision="ieee")
                out_at = (tokens[None, :] * HEADS + head) * VALUE_SIZE + values
                tl.store(out + row * (HEADS * VALUE_SIZE) + out_at, read, in_values)
                state = tl.dot(left, k, state * tl.exp(at_end), input_precision="ieee")
            target = tl.load(targets + chunk)
            tl.store(states + target.to(tl.int64) * SLOT + state_at, state, in_state & (target >= 0))


@triton.jit
def _delta_norm_kernel(
    out, qkvz, norm, eps, counts, blocks, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each block and value head. The queries' scale is applied only here, to spare float16's range."""
    wait_for_inputs(PDL)
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    values = tl.arange(0, VALUES)[None, :]
    channels, gain = tl.program_id(1) * VALUE_SIZE + values, tl.load(norm + values, values < VALUE_SIZE, 0.0)
    for item in range(tl.program_id(0), tl.load(counts + 1), tl.num_programs(0)):
        rows = tl.load(blocks + item * _FIELDS).to(tl.int64) + tl.arange(0, BLOCK)[:, None]
        inside = (rows < tl.load(blocks + item * _FIELDS + 1)) & (values < VALUE_SIZE)
        read = tl.load(out + rows * (HEADS * VALUE_SIZE) + channels, inside, 0.0).to(tl.float32)
        z = tl.load(qkvz + rows * STRIDE + CHANNELS + channels, inside, 0.0).to(tl.float32)
        read *= tl.rsqrt(tl.sum(read * read, 1) / VALUE_SIZE + eps * KEY_SIZE)[:, None] * gain
        tl.store(out + rows * (HEADS * VALUE_SIZE) + channels, read * z / (1.0 + tl.exp(-z)), inside)

"""Matmuls that dequantize weights in registers. For MoE, each block of rows can use its own expert."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.triton.dequantize import dequantize_words
from engine.kernels.triton.launch import card, cdiv, launch, next_power_of_2, wait_for_inputs
from engine.kernels.triton.tuning import tuned
from engine.kernels.triton.weights import RUN, SPAN, Weight, dequantize, load_words

# Above this many rows, dequantizing the whole weight for cuBLAS should be faster than the fused kernel.
MOST_FUSED_ROWS = 256
_MOST_SPLITS = 16
_MOST_SPLIT_TILES = 4096


class Blocks(NamedTuple):
    """Launch settings."""

    outputs: int
    depth: int  # columns per iteration of the loop; with quantized weights, SPAN is used instead
    warps: int
    stages: int
    programs: int  # per multiprocessor. Split-K divides the columns until there are about this many.


_FOR_FLOAT32 = (Blocks(32, 32, 4, 1, 2),)
_FOR_FEW_ROWS = (
    *(Blocks(64, 128, 4, 2, 4), Blocks(64, 128, 4, 4, 4), Blocks(64, 128, 4, 4, 8), Blocks(64, 128, 4, 4, 2)),
    *(Blocks(32, 128, 2, 4, 1), Blocks(32, 128, 2, 4, 8), Blocks(128, 128, 4, 4, 2), Blocks(128, 128, 4, 4, 4)),
)
_FOR_MANY_ROWS = (
    *(Blocks(32, 32, 8, 2, 2), Blocks(64, 64, 4, 3, 2), Blocks(128, 64, 4, 3, 2), Blocks(128, 64, 4, 4, 1)),
    *(Blocks(128, 64, 8, 4, 1), Blocks(128, 64, 8, 3, 2), Blocks(256, 64, 8, 3, 1)),
)


class Routes(NamedTuple):
    """Which expert multiplies which rows. A pair is a token and one of its choices: token * choices + choice."""

    pairs: Tensor  # [blocks, rows in a block] int32, padded with -1
    experts: Tensor  # [blocks] int32: each block's expert, or -1 if it is not used
    num_experts: int
    num_pairs: int
    sorted: bool  # if False, each pair is a block of its own


def block_rows(rows: int, dtype: torch.dtype) -> int:
    """The rows of one tile. Kernels are compiled and tuned for each of these few sizes."""
    return min(max(16, next_power_of_2(rows)), 32 if dtype == torch.float32 else 128)


def linear(weight: Weight, bias: Tensor | None, x: Tensor) -> Tensor:
    """x @ weight.T + bias."""
    x = weight.in_order(x)
    if len(x) > MOST_FUSED_ROWS:
        return F.linear(x, dequantize(weight, x.dtype), bias)
    return matmul(weight, x, bias)


def matmul(weight: Weight, x: Tensor, bias: Tensor | None = None, routes: Routes | None = None) -> Tensor:
    """With `routes`, the result has a row for each pair, and `x` has one for each pair or for each token."""
    x, device, has_bias = x.contiguous(), card(x.device), int(bias is not None)
    bias = x if bias is None else bias  # a dummy pointer, so one compiled kernel serves with and without a bias
    if routes:
        (row_blocks, rows), m, n = routes.pairs.shape, routes.num_pairs, weight.rows // routes.num_experts
    else:
        m, n, rows = len(x), weight.rows, block_rows(len(x), x.dtype)
        row_blocks = cdiv(m, rows)
    pairs, experts = routes[:2] if routes else (None, None)

    def run(blocks: Blocks) -> Tensor:
        depth = blocks.depth if weight.kind == "dense" else SPAN.value
        grid, turns = (cdiv(n, blocks.outputs), row_blocks), cdiv(weight.columns, depth)
        tiles = grid[0] * grid[1]
        wanted = min(blocks.programs * device.multiprocessors // tiles, _MOST_SPLITS, turns // 2)
        split_turns = cdiv(turns, max(1, wanted if tiles <= _MOST_SPLIT_TILES else 1))
        splits, out = cdiv(turns, split_turns), x.new_empty(m, n)
        partials = x.new_empty(tiles * splits * rows * blocks.outputs if splits > 1 else 4, dtype=torch.float32)
        launch(
            _matmul_kernel, (*grid, splits),
            x, weight.data, weight.scales, weight.table, bias, out, pairs, experts, partials, _arrivals(x.device),
            m, n, weight.columns, weight.rows, weight.data.stride(0), split_turns, m // len(x), has_bias,
            weight.kind, weight.group, weight.lookup, device.capability, rows, blocks.outputs, depth,
            num_warps=blocks.warps, num_stages=blocks.stages,
        )  # fmt: skip
        return out

    candidates = _FOR_FLOAT32 if x.dtype == torch.float32 else _FOR_FEW_ROWS if rows <= 32 else _FOR_MANY_ROWS
    kind = (
        ("experts" if routes.sorted else "few experts") if routes else ("matmul" if row_blocks > 1 else "thin matmul")
    )
    return tuned(f"{kind} {x.dtype} {weight.kind}/{weight.group} {rows}x{n}x{weight.columns}", candidates, run)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Counts the finished splits of each tile. Every launch resets the counts to zero."""
    return torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["m", "split_turns", "choices", "has_bias"])
def _matmul_kernel(
    x, data, scales, table, bias, out, pairs, experts, partials, arrivals,
    m, n, columns, all_rows, stride, split_turns, choices, has_bias,
    KIND: tl.constexpr, GROUP: tl.constexpr, LOOKUP: tl.constexpr, CAPABILITY: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each tile of the result and each split of the columns.

    The tile is computed transposed. Tensor cores can then read the weights from the registers in which they were
    dequantized, and an input of few rows wastes less of each instruction.
    """
    wait_for_inputs(PDL)
    outputs, rows = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    if experts is None:
        weight_rows, present, sources = outputs, rows < m, rows
    else:
        expert = tl.load(experts + tl.program_id(1))
        if expert < 0:
            return
        rows = tl.load(pairs + rows)
        weight_rows, present, sources = expert * n + outputs, rows >= 0, rows // choices
    weight_rows, live, present = weight_rows.to(tl.int64)[:, None], (outputs < n)[:, None], present[None, :]
    x += sources.to(tl.int64)[None, :] * columns
    DTYPE: tl.constexpr = x.dtype.element_ty
    CODES: tl.constexpr = 4 if KIND == "int4" or KIND == "table4" else 2  # in a word

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    first_turn = tl.program_id(2) * split_turns
    for turn in range(first_turn, tl.minimum(first_turn + split_turns, tl.cdiv(columns, DEPTH))):
        first = turn * DEPTH
        if KIND == "dense":
            k = first + tl.arange(0, DEPTH)
            weights = tl.load(data + weight_rows * stride + k[None, :], live & (k < columns)[None, :], 0.0)
            inputs = tl.load(x + k[:, None], present & (k < columns)[:, None], 0.0)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
        else:
            for j in tl.static_range(4):
                if j % CODES == 0:
                    words = load_words(data, weight_rows, live, first, stride, j, KIND)
                if j * RUN % GROUP == 0:
                    stored = tl.load(scales + (first + j * RUN) // GROUP * all_rows + weight_rows, live, 0)
                weights = dequantize_words(words, j % CODES, stored, table, DTYPE, KIND, LOOKUP, CAPABILITY)
                k = first + j * RUN + tl.arange(0, RUN)[:, None]
                total = tl.dot(weights, tl.load(x + k, present & (k < columns), 0.0), total, input_precision="ieee")

    splits = tl.num_programs(2)
    if splits > 1:  # the last split to end adds them all, in a fixed order
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        partials += tile * splits * (ROWS * OUTPUTS)
        within = tl.arange(0, ROWS)[None, :] * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        tl.store(partials + tl.program_id(2) * (ROWS * OUTPUTS) + within, total, present)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < splits - 1:
            return
        tl.store(arrivals + tile, 0)
        total = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for split in tl.range(splits, loop_unroll_factor=4 if ROWS * OUTPUTS <= 2048 else 1):
            total += tl.load(partials + split * (ROWS * OUTPUTS) + within, present, 0.0, cache_modifier=".cg")
    total += tl.load(bias + outputs[:, None], live & (has_bias > 0), 0.0).to(tl.float32)
    tl.store(out + rows.to(tl.int64)[None, :] * n + outputs[:, None], total.to(DTYPE), live & present)

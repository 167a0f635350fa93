"""W8A8 matmuls on FP8 tensor cores, for many rows. Each row of the input is quantized to FP8 too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.triton import matmul
from engine.kernels.triton.launch import launch, wait_for_inputs
from engine.kernels.triton.weights import RUN, Weight

_FEWEST_ROWS = 65  # with fewer rows the matmul is memory-bound, and quantizing the input would gain nothing
_LARGEST = tl.constexpr(448.0)
_AT_ONCE = 2048


def takes(weight: Weight) -> bool:
    return weight.kind == "fp8" and weight.group >= weight.columns and weight.order is None and weight.rows % 16 == 0


def linear(weight: Weight, bias: Tensor | None, x: Tensor) -> Tensor:
    if len(x) < _FEWEST_ROWS:
        return matmul.linear(weight, bias, x)
    assert weight.scales is not None
    codes = weight.data.view(torch.float8_e4m3fn)
    rounded, scales = codes.new_empty(len(x), codes.shape[1]), x.new_empty((len(x), 1), dtype=torch.float32)
    launch(_round_kernel, (len(x),), x.contiguous(), rounded, scales, weight.columns, codes.shape[1], _AT_ONCE)
    return torch._scaled_mm(rounded, codes.T, scales, weight.scales[:1].view(torch.float32), bias, out_dtype=x.dtype)


@triton.jit
def _round_kernel(x, out, scales, COLUMNS: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program for each row. It writes the columns in the order in which the weight's words hold them."""
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    x, out = x + row * COLUMNS, out + row * PADDED
    largest = tl.zeros([BLOCK], tl.float32)
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + columns, columns < COLUMNS, 0.0).to(tl.float32)))
    scale = tl.maximum(tl.max(largest), 1e-20) / _LARGEST
    tl.store(scales + row, scale)
    for first in range(0, PADDED, BLOCK):
        words = tl.arange(0, BLOCK // 2)
        low = first + words // RUN * (2 * RUN) + words % RUN
        pairs = tl.join(tl.load(x + low, low < COLUMNS, 0.0), tl.load(x + low + RUN, low + RUN < COLUMNS, 0.0))
        columns = first + tl.arange(0, BLOCK)
        tl.store(out + columns, (pairs.reshape(BLOCK).to(tl.float32) / scale).to(tl.float8e4nv), columns < PADDED)

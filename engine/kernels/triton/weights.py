"""The layout in which the Triton kernels read a weight."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from engine.checkpoint.quant.weight import QuantizedWeight
from engine.kernels.torch.packed import regroup
from engine.kernels.triton.dequantize import ZERO_POINT_BITS, dequantize_words, lookup_ptx
from engine.kernels.triton.launch import card, cdiv, launch, wait_for_inputs

SPAN = tl.constexpr(128)  # a quantized row holds a multiple of this many weights
RUN = tl.constexpr(32)  # adjacent weights that always share a scale
_DEQUANTIZED_ROWS = 64


class Weight(NamedTuple):
    """A matrix of N rows, or several of the same shape, one below the other.

    Quantized values are packed into int16 words so that the jth values of 32 adjacent words are 32 adjacent weights. So
    a shift and a mask turn a tile of words into a tile of weights, with no shuffling between threads. `data` is [spans,
    N, 32] words in 4 bits, [N, padded columns / 2] words in 8 bits, and otherwise the matrix itself.

    `scales` is [groups, N] int32: the bits of a float32. The integer kinds keep their zero point in the lowest nine
    bits, which loses nothing from a scale that was stored in 16 bits.
    """

    kind: str  # a `QuantType`, or "dense"
    data: Tensor
    rows: int
    columns: int  # without the padding at the end
    group: int = 0
    scales: Tensor | None = None
    table: Tensor | None = None
    order: Tensor | None = None  # as in `engine.kernels.torch.packed.Packed`
    lookup: str | None = None  # the table, as PTX

    @classmethod
    def dense(cls, matrix: Tensor) -> Weight:
        return cls("dense", matrix, *matrix.shape)

    @classmethod
    def quantized(cls, matrix: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> Weight | None:
        """Pack `matrix` for inputs of `dtype`. Returns None if that would be no smaller than 16 bits."""
        if not (grouped := regroup(matrix.to(device), SPAN.value)):
            return None
        rows = len(grouped.codes)
        if matrix.kind.endswith("4"):
            a, b, c, d = grouped.codes.reshape(rows, -1, 4, RUN.value).transpose(0, 1).unbind(2)
            data = torch.stack([a | b << 4, c | d << 4], dim=3).flatten(2)
        else:
            data = grouped.codes.reshape(rows, -1, 2, RUN.value).transpose(2, 3).flatten(1)
        scales = grouped.scales.T.contiguous().view(torch.int32)
        if grouped.zeros is not None:
            low = ZERO_POINT_BITS.value
            scales = (scales + (low + 1) // 2) & ~low | grouped.zeros.T.int()
        lookup = lookup_ptx(matrix.table, dtype) if matrix.table is not None and dtype.itemsize == 2 else None
        parts = (grouped.group, scales.contiguous(), grouped.table, grouped.order, lookup)
        return cls(matrix.kind, data.contiguous().view(torch.int16), rows, grouped.columns, *parts)

    def in_order(self, x: Tensor) -> Tensor:
        """Permute the input's columns to match the weight's."""
        return x if self.order is None else F.pad(x, (0, 1)).index_select(1, self.order)


@triton.jit
def load_words(data, rows, live, first, stride, J: tl.constexpr, KIND: tl.constexpr):
    """[rows, 32]: the words that hold run J of the span that begins at column `first`."""
    words = tl.arange(0, RUN)[None, :]
    if KIND == "int4" or KIND == "table4":
        at = (first // SPAN).to(tl.int64) * stride + rows * RUN + words
    else:
        at = rows * stride + tl.multiple_of(first // 2, RUN) + J // 2 * RUN + words
    return tl.load(data + at, live, 0)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    out = weight.data.new_empty((weight.rows, weight.columns), dtype=dtype)
    launch(
        _dequantize_kernel, (cdiv(weight.columns, SPAN.value), cdiv(weight.rows, _DEQUANTIZED_ROWS)),
        out, weight.data, weight.scales, weight.table, weight.rows, weight.columns, weight.data.stride(0),
        weight.kind, weight.group, weight.lookup, card(out.device).capability, _DEQUANTIZED_ROWS,
    )  # fmt: skip
    return out


@triton.jit
def _dequantize_kernel(
    out, data, scales, table, n, columns, stride,
    KIND: tl.constexpr, GROUP: tl.constexpr, LOOKUP: tl.constexpr, CAPABILITY: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each span of some rows."""
    wait_for_inputs(PDL)
    CODES: tl.constexpr = 4 if KIND == "int4" or KIND == "table4" else 2  # in a word
    first, rows = tl.program_id(0) * SPAN, (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    for j in tl.static_range(4):
        if j % CODES == 0:
            words = load_words(data, rows, rows < n, first, stride, j, KIND)
        if j * RUN % GROUP == 0:
            stored = tl.load(scales + (first + j * RUN) // GROUP * n + rows, rows < n, 0)
        values = dequantize_words(words, j % CODES, stored, table, out.dtype.element_ty, KIND, LOOKUP, CAPABILITY)
        k = first + j * RUN + tl.arange(0, RUN)[None, :]
        tl.store(out + rows * columns + k, values, (rows < n) & (k < columns))

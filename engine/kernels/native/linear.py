"""Matmuls of float32 activations with weights that are quantized or kept in their stored dtype."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.native.library import KINDS, Matrix, library
from engine.kernels.native.recording import launch
from engine.kernels.torch.packed import PADDING, Packed
from engine.types import SPECULATIVE_ROWS

_HUGE_PAGE = 2**21
_QUANTIZED_AT_ONCE = 2**22
_threads = torch.get_num_threads


class NativeLinear:
    """x @ weight.T + bias. The weight may have no rows or no columns."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, int8: bool = False, bfloat16: bool = False) -> None:
        """`weight` is copied. With `bfloat16`, large matmuls go to oneDNN, which rounds x and the result."""
        self._rows, self._columns = rows, columns = weight.shape
        kept = torch.int8 if int8 else weight.dtype if weight.element_size() == 2 else torch.float32
        padded = _zeros(rows, -(-columns // PADDING) * PADDING, kept)
        self._weight, self._bias, self._scales = padded[:, :columns], bias, None
        self.plain_weight = None if int8 else self._weight
        if int8 and columns:
            self._scales = _quantize(weight, self._weight)
        else:
            self._weight.copy_(weight)
        self._bfloat16 = bfloat16 and kept == torch.bfloat16
        self._matmul = _Matmul(KINDS[kept], padded, columns, scales=self._scales, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        m = x.shape[0]
        if not (m and self._rows and self._columns):
            return F.linear(x, self._weight.float(), self._bias)
        if self._bfloat16 and m > SPECULATIVE_ROWS:  # so that drafts never change the rounding
            y = F.linear(x.bfloat16(), self._weight)
            return y.float() if self._bias is None else y + self._bias
        return self._matmul(x)


def packed_matmul(weight: Packed) -> Callable[[Tensor], Tensor]:
    data = _zeros(len(weight.data), weight.data.shape[1], torch.uint8).copy_(weight.data)
    return _Matmul(KINDS[weight.kind], data, weight.columns, weight.group, None, None, weight.scales, weight.table)


class _Matmul:
    """A `Matrix`, and the tensors that it points into."""

    def __init__(
        self,
        kind: int,
        data: Tensor,
        columns: int,
        group: int = 1,
        scales: Tensor | None = None,
        bias: Tensor | None = None,
        group_scales: Tensor | None = None,
        table: Tensor | None = None,
    ) -> None:
        self._rows, self._columns, self._tensors = len(data), columns, (data, scales, bias, group_scales, table)
        steps = data.shape[1] * data.element_size(), 0 if group_scales is None else group_scales[0].numel()
        addresses = (None if tensor is None else tensor.data_ptr() for tensor in self._tensors)
        self._matrix = Matrix(kind, len(data), columns, *steps, group.bit_length() - 1, *addresses)
        self._address, self._matmul = ctypes.addressof(self._matrix), library().matmul

    def __call__(self, x: Tensor) -> Tensor:
        m, columns = x.shape
        if columns != self._columns or x.dtype is not torch.float32 or not x.is_contiguous():
            raise ValueError(f"Expected dense float32 rows of {self._columns}, not {x.dtype} {list(x.shape)}.")
        y = x.new_empty(m, self._rows)
        launch(self._matmul, self._address, x.data_ptr(), columns, m, y.data_ptr(), _threads())
        return y


def _quantize(weight: Tensor, out: Tensor) -> Tensor:
    """Quantize each row to int8, with its largest magnitude over 127 as the scale. Returns the scales."""
    scales, step = [torch.empty(0)], max(1, _QUANTIZED_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = weight[start : start + step].to(torch.float32, copy=True)
        scales.append(rows.abs().amax(dim=1).clamp_(min=1e-30).div_(127))
        out[start : start + step] = rows.div_(scales[-1][:, None]).round_()
    return torch.cat(scales)


def _zeros(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Allocate zeros in huge pages if possible. With small pages, streaming weights stalls on TLB misses."""
    size = rows * columns * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.zeros(rows, columns, dtype=dtype)
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size].view(dtype).view(rows, columns)

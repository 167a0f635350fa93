"""Matrix products of float32 activations with weights that stay as they were stored, or in 8 bits."""

import ctypes
import mmap
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.native.library import Matrix, library

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}  # as in formats.h
_PADDING = 64
_HUGE_PAGE = 2**21
_BFLOAT16_ROWS = 32  # below this, reading the weights is the cost
_QUANTIZED_AT_ONCE = 2**22
_threads = torch.get_num_threads


class NativeLinear:
    """x @ weight.T + bias. Either side of the weight may be empty."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, int8: bool = False, bfloat16: bool = False) -> None:
        """`weight` is copied. With `bfloat16`, large products are left to oneDNN, which rounds x and the result."""
        self._rows, self._columns = rows, columns = weight.shape
        kept = torch.int8 if int8 else weight.dtype if weight.dtype in KINDS else torch.float32
        padded = _zeros(rows, -(-columns // _PADDING) * _PADDING, kept)
        self._weight, self._bias, self._scales = padded[:, :columns], bias, None
        self.plain_weight = None if int8 else self._weight
        if int8 and columns:
            self._scales = _quantize(weight, self._weight)
        else:
            self._weight.copy_(weight)
        self._bfloat16 = bfloat16 and kept == torch.bfloat16
        addresses = (None if tensor is None else tensor.data_ptr() for tensor in (padded, self._scales, bias))
        self._matrix = Matrix(KINDS[kept], rows, columns, padded.shape[1] * kept.itemsize, *addresses)
        self._address, self._matmul = ctypes.addressof(self._matrix), library().matmul

    def __call__(self, x: Tensor) -> Tensor:
        m, columns = x.shape
        if not (m and self._rows and self._columns):
            return F.linear(x, self._weight.float(), self._bias)
        if self._bfloat16 and m >= _BFLOAT16_ROWS:
            y = F.linear(x.bfloat16(), self._weight)
            return y.float() if self._bias is None else y + self._bias
        if columns != self._columns or x.dtype is not torch.float32 or not x.is_contiguous():
            raise ValueError(f"Expected dense float32 rows of {self._columns}, not {x.dtype} {list(x.shape)}.")
        y = x.new_empty(m, self._rows)
        self._matmul(self._address, x.data_ptr(), columns, m, y.data_ptr(), _threads())
        return y


def _quantize(weight: Tensor, out: Tensor) -> Tensor:
    """Rounds each row to whole multiples of its largest magnitude over 127. Returns those scales."""
    scales, step = [torch.empty(0)], max(1, _QUANTIZED_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = weight[start : start + step].to(torch.float32, copy=True)
        scales.append(rows.abs().amax(dim=1).clamp_(min=1e-30).div_(127))
        out[start : start + step] = rows.div_(scales[-1][:, None]).round_()
    return torch.cat(scales)


def _zeros(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """In huge pages where the system has them: with small ones, streaming weights waits for page tables."""
    size = rows * columns * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.zeros(rows, columns, dtype=dtype)
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size].view(dtype).view(rows, columns)

"""The layout in which the native and plain kernels read quantized weights, and their matmul in plain torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.checkpoint.quant.weight import QuantizedWeight, QuantType, values_of

PADDING = 64  # a row holds a multiple of this many weights
CHUNK = 32  # in 4 bits, byte j of a chunk has weight j in its low half and weight j + 16 in its high one
_WIDENED_AT_ONCE = 2**24


@dataclass(frozen=True)
class Packed:
    """weight[n, k] = value of its code * scales[n, k // group, 0], plus scales[n, k // group, 1] for integers."""

    kind: QuantType
    data: Tensor  # [N, bytes] uint8
    scales: Tensor  # [N, G, 1 or 2] float32
    group: int  # a power of two, and at least a chunk
    columns: int  # without the padding at the end
    table: Tensor | None = None
    # The input column that each packed column reads. It is set only if a shard boundary falls inside a group, or groups
    # are scattered (GPTQ's act-order). An index one past the last input marks padding.
    order: Tensor | None = None

    def to(self, device: torch.device) -> Packed:
        table, order = (None if tensor is None else tensor.to(device) for tensor in (self.table, self.order))
        return replace(self, data=self.data.to(device), scales=self.scales.to(device), table=table, order=order)


class Grouped(NamedTuple):
    """A matrix whose columns are arranged in groups of one size. The other fields are those of `Packed`."""

    codes: Tensor  # [N, padded columns] uint8
    scales: Tensor  # [N, G] float32
    zeros: Tensor | None
    group: int
    columns: int
    table: Tensor | None
    order: Tensor | None


def regroup(matrix: QuantizedWeight, padding: int) -> Grouped | None:
    """Sort the columns into equal groups and pad rows to a multiple of `padding`. None if 16 bits would be as small."""
    rows, inputs = matrix.shape
    if not rows or not inputs:
        return None
    sorted_groups, by_group = matrix.groups.sort(stable=True)
    present, counts = sorted_groups.unique_consecutive(return_counts=True)
    bits, fields = 4 if matrix.kind.endswith("4") else 8, 1 if matrix.zeros is None else 2

    def width(group: int) -> int:
        return int((-(-counts[:-1] // group)).sum()) * group + int(counts[-1])

    def row_bits(group: int) -> int:
        return width(group) * bits + -(-width(group) // group) * fields * 32

    group = min((CHUNK << shift for shift in range(int(counts.max()).bit_length())), key=row_bits)
    if row_bits(group) >= 16 * inputs:
        return None
    runs, columns = -(-counts // group), width(group)
    padded = -(-columns // padding) * padding
    shifts = (runs.cumsum(0) - runs) * group - (counts.cumsum(0) - counts)
    places = torch.arange(inputs) + shifts.repeat_interleave(counts)
    sources = torch.full((columns,), inputs).index_copy_(0, places, by_group)
    order = None if torch.equal(sources, torch.arange(inputs)) else sources.to(matrix.codes.device)
    codes = F.pad(matrix.codes if order is None else F.pad(matrix.codes, (0, 1))[:, order], (0, padded - columns))

    def of_each_group(values: Tensor) -> Tensor:
        return F.pad(values[:, present.repeat_interleave(runs)], (0, -(-padded // group) - int(runs.sum())))

    zeros = None if matrix.zeros is None else of_each_group(matrix.zeros)
    return Grouped(codes, of_each_group(matrix.scales), zeros, group, columns, matrix.table, order)


def pack(matrix: QuantizedWeight) -> Packed | None:
    if not (grouped := regroup(matrix, PADDING)):
        return None
    codes, scales = grouped.codes, grouped.scales[:, :, None]
    if matrix.kind.endswith("4"):
        low, high = codes.reshape(len(codes), -1, 2, CHUNK // 2).unbind(2)
        codes = (low | high << 4).flatten(1)
    if grouped.zeros is not None:
        scales = torch.cat([scales, -grouped.zeros[:, :, None] * scales], dim=2)
    return Packed(matrix.kind, codes.contiguous(), scales.contiguous(), *grouped[3:])


class PackedLinear:
    """x @ weight.T + bias, where `matmul` multiplies by the weight's columns as they are packed."""

    plain_weight = None

    def __init__(self, matmul: Callable[[Tensor], Tensor], order: Tensor | None, bias: Tensor | None) -> None:
        self._matmul, self._order, self._bias = matmul, order, bias

    def __call__(self, x: Tensor) -> Tensor:
        y = self._matmul(x if self._order is None else F.pad(x, (0, 1)).index_select(1, self._order))
        return y if self._bias is None else y.add_(self._bias)


def plain_matmul(weight: Packed, x: Tensor) -> Tensor:
    """Dequantize and multiply a few rows at a time. This runs on any device, slowly."""
    step = max(1, _WIDENED_AT_ONCE // weight.columns)
    groups = torch.arange(weight.columns, device=x.device) // weight.group
    outputs = []
    for codes, scales in zip(weight.data.split(step), weight.scales.split(step), strict=True):
        if weight.kind.endswith("4"):
            chunks = codes.unflatten(1, (-1, CHUNK // 2))
            codes = torch.cat([chunks & 15, chunks >> 4], dim=2).flatten(1)
        values = values_of(weight.kind, codes[:, : weight.columns], weight.table).mul_(scales[:, groups, 0])
        if scales.shape[2] > 1:
            values += scales[:, groups, 1]
        outputs.append(F.linear(x, values.to(x.dtype)))
    return torch.cat(outputs, dim=1)

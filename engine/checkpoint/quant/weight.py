"""`QuantizedWeight`: a quantized matrix in the one form that all file formats and all kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F

# int4 and int8: a code is its own value. table4: it is an index into 16 values. fp8: it is an e4m3 float.
QuantType = Literal["int4", "int8", "table4", "fp8"]


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[n, k] = (value of codes[n, k] - zeros[n, g]) * scales[n, g], where g = groups[k]."""

    kind: QuantType
    codes: torch.Tensor  # [N, K] uint8, one for each weight
    groups: torch.Tensor  # [K] int64, in any order
    scales: torch.Tensor  # [N, G] float32
    zeros: torch.Tensor | None = None  # like the scales; for the integer kinds
    table: torch.Tensor | None = None  # [16] float32

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def to(self, device: torch.device) -> QuantizedWeight:
        """`groups` stays on the host."""
        zeros, table = (None if tensor is None else tensor.to(device) for tensor in (self.zeros, self.table))
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), zeros=zeros, table=table)

    def sliced(self, part: range | None, dim: int) -> QuantizedWeight:
        if part is None:
            return self
        cut = slice(part.start, part.stop) if part else slice(0, 0)
        if dim:
            return replace(self, codes=self.codes[:, cut], groups=self.groups[cut])
        zeros = None if self.zeros is None else self.zeros[cut]
        return replace(self, codes=self.codes[cut], scales=self.scales[cut], zeros=zeros)

    def padded(self, size: int, dim: int) -> QuantizedWeight:
        """Pad to `size`. New rows are zero. New columns join the last group and may not be, so their inputs must be."""
        if not (missing := size - self.shape[dim]):
            return self
        if dim:
            groups = torch.cat([self.groups, self.groups[-1:].expand(missing)])
            return replace(self, codes=F.pad(self.codes, (0, missing)), groups=groups)
        below = (0, 0, 0, missing)
        zeros = None if self.zeros is None else F.pad(self.zeros, below)
        return replace(self, codes=F.pad(self.codes, below), scales=F.pad(self.scales, below), zeros=zeros)

    def dense(self) -> torch.Tensor:
        """Dequantize to float32."""
        values = values_of(self.kind, self.codes, self.table)
        if self.zeros is not None:
            values -= self.zeros[:, self.groups]
        return values.mul_(self.scales[:, self.groups])

    def stacks_with(self, other: QuantizedWeight) -> bool:
        same_table = self.table is None or (other.table is not None and torch.equal(self.table, other.table))
        return self.kind == other.kind and same_table and torch.equal(self.groups, other.groups)


AnyWeight = torch.Tensor | QuantizedWeight


def stack(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(parts[0], codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)


def values_of(kind: QuantType, codes: torch.Tensor, table: torch.Tensor | None) -> torch.Tensor:
    if table is not None:
        return table[codes.int()]
    return (codes.view(torch.float8_e4m3fn) if kind == "fp8" else codes).float()

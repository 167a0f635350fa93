"""One rank's part of a linear layer: the matmul, the LoRA updates, and the all-reduce."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.parallel.group import Group

Layer = Callable[[torch.Tensor], torch.Tensor]
RowAdapters = torch.Tensor | None  # [rows, 1]: each row's adapter, from 1, or 0 for none. None if no row has one.


class LowRankUpdates(NamedTuple):
    """The LoRA factors of all adapters, concatenated along the rank dimension.

    Between `down` and `up`, each row zeroes the channels of all adapters but its own. So any mix of adapters takes two
    matmuls of fixed shapes, which a graph can capture.
    """

    down: Layer
    up: Layer
    owners: torch.Tensor  # the adapter of each channel


class Projection:
    def __init__(self, matmul: Layer, updates: LowRankUpdates | None = None, group: Group | None = None) -> None:
        self._matmul, self._updates, self._group = matmul, updates, group

    def __call__(self, x: torch.Tensor, adapters: RowAdapters = None) -> torch.Tensor:
        y = self._matmul(x)
        if adapters is not None and (updates := self._updates):
            y += updates.up(updates.down(x).masked_fill_(adapters != updates.owners, 0))
        return self._group.all_reduce(y) if self._group else y


def padded(tensor: torch.Tensor, size: int, dim: int) -> torch.Tensor:
    """Pad dimension `dim` with zeros at its end, up to `size`."""
    missing = size - tensor.shape[dim]
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing)) if missing else tensor

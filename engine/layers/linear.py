"""One rank's part of a linear layer: the matmul, the LoRA updates, and the all-reduce."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.checkpoint.adapters import Adapter
from engine.kernels.precision import Precision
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


def low_rank_updates(
    adapters: Sequence[Adapter],
    parts: Sequence[tuple[str, range | None]],
    heights: Sequence[int],
    columns: range | None,
    width: int,
    precision: Precision,
) -> LowRankUpdates | None:
    """Build the LoRA updates for a weight that stacks the given `parts` of layers and reads the input `columns`.

    `heights` and `width` include any padding.
    """
    downs, ups, owners = [], [], []
    tops = [0, *accumulate(heights)]
    for number, adapter in enumerate(adapters, 1):
        for name in dict.fromkeys(name for name, _ in parts if name in adapter):
            update = adapter[name]
            up = torch.zeros(tops[-1], update.rank)
            for top, height, (part, rows) in zip(tops, heights, parts, strict=False):
                if part == name:
                    scaled = _cut(update.b.open().flatten(1), rows, 0).float() * update.scale
                    up[top : top + height] = padded(scaled, height, 0)
            downs.append(padded(_cut(update.a.open().flatten(1), columns, 1).float(), width, 1))
            ups.append(up)
            owners += [number] * update.rank
    if not owners:
        return None
    down, up_matmul = (precision.linear(matrix, exact=True) for matrix in (torch.cat(downs), torch.cat(ups, dim=1)))
    return LowRankUpdates(down, up_matmul, torch.tensor(owners, dtype=torch.int32).to(precision.device))


def padded(tensor: torch.Tensor, size: int, dim: int) -> torch.Tensor:
    """Pad dimension `dim` with zeros at its end, up to `size`."""
    missing = size - tensor.shape[dim]
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing)) if missing else tensor


def _cut(matrix: torch.Tensor, part: range | None, dim: int) -> torch.Tensor:
    return matrix if part is None else matrix.narrow(dim, part.start if part else 0, len(part))

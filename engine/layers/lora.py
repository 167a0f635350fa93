"""LoRA's two thin matmuls, for the adapters given at the start and for slots that take adapters while serving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.checkpoint.adapters import Adapter, Update
from engine.kernels.precision import Precision
from engine.layers.linear import Layer, LowRankUpdates, padded


class FusedLayers(NamedTuple):
    """A weight that stacks the rows of `parts`, and reads the input `columns`. The sizes include any padding."""

    parts: Sequence[tuple[str, range | None]]
    heights: Sequence[int]
    columns: range | None
    width: int

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.parts))

    def factors(self, name: str, update: Update) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's part of one layer's update: down [rank, width], and up [height, rank] with the scale in it."""
        tops, b = [0, *accumulate(self.heights)], update.b.open().flatten(1)
        up = torch.zeros(tops[-1], update.rank)
        for top, height, (part, rows) in zip(tops, self.heights, self.parts, strict=False):
            if part == name:
                up[top : top + height] = padded(_cut(b, rows, 0).float() * update.scale, height, 0)
        return padded(_cut(update.a.open().flatten(1), self.columns, 1).float(), self.width, 1), up


class SlotWeights(NamedTuple):
    """The channels that all slots have in one matmul. They are views of its weights, which never move."""

    fused: FusedLayers
    down: torch.Tensor  # [slots * channels, width]
    up: torch.Tensor  # [height, slots * channels]


@dataclass
class LoraSlots:
    """A slot has `rank` channels for each of `layers`. Loading the model fills in `weights`."""

    count: int
    rank: int
    layers: frozenset[str]
    weights: list[SlotWeights] = field(default_factory=list)


def low_rank_updates(
    adapters: Sequence[Adapter], slots: LoraSlots | None, fused: FusedLayers, precision: Precision
) -> LowRankUpdates | None:
    """The adapters are numbered from 1, and the slots after them."""
    downs, ups, owners = [], [], []
    for number, adapter in enumerate(adapters, 1):
        for name in (name for name in fused.names if name in adapter):
            down, up = fused.factors(name, adapter[name])
            downs.append(down)
            ups.append(up)
            owners += [number] * len(down)
    build: Callable[[torch.Tensor], Layer] = partial(precision.linear, exact=True)
    if slots and slots.count and slots.layers.issuperset(fused.names):
        first, channels = len(owners), slots.rank * len(fused.names)
        owners += [len(adapters) + 1 + slot for slot in range(slots.count) for _ in range(channels)]
        downs.append(torch.zeros(len(owners) - first, fused.width))
        ups.append(torch.zeros(sum(fused.heights), len(owners) - first))
        (down_matmul, down), (up_matmul, up) = (_writable(m, precision) for m in (torch.cat(downs), torch.cat(ups, 1)))
        slots.weights.append(SlotWeights(fused, down[first:], up[:, first:]))
    elif owners:
        down_matmul, up_matmul = build(torch.cat(downs)), build(torch.cat(ups, 1))
    else:
        return None
    return LowRankUpdates(down_matmul, up_matmul, torch.tensor(owners, dtype=torch.int32).to(precision.device))


def _writable(matrix: torch.Tensor, precision: Precision) -> tuple[Layer, torch.Tensor]:
    """A matmul, and the weight that it reads. oneDNN's blocked layout is avoided, since it cannot be written to."""
    if precision.native:
        linear = precision.linear(matrix, exact=True)
        assert linear.plain_weight is not None
        return linear, linear.plain_weight
    weight = precision.placed(matrix)
    return partial(F.linear, weight=weight), weight


def _cut(matrix: torch.Tensor, part: range | None, dim: int) -> torch.Tensor:
    return matrix if part is None else matrix.narrow(dim, part.start if part else 0, len(part))

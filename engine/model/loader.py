"""Building one rank's layers from its slices of the checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from engine.checkpoint.weights import Weights
from engine.kernels.linear import Linear
from engine.parallel.group import Group

Layer = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Loader:
    weights: Weights
    group: Group
    device: torch.device
    dtype: torch.dtype
    decode: bool = True  # see `Linear`

    def tensor(self, name: str, part: range | None = None, dim: int = 0) -> torch.Tensor:
        stored = self.weights.read(name, part, dim)
        return stored.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def column_parallel(self, *parts: tuple[str, range]) -> Layer:
        """Some output channels of one or more layers that read the same input, as one matrix product."""

        def stacked(kind: str) -> torch.Tensor:
            return torch.cat([self.tensor(f"{name}.{kind}", channels) for name, channels in parts])

        bias = stacked("bias") if f"{parts[0][0]}.bias" in self.weights else None
        return Linear(stacked("weight"), bias, decode=self.decode)

    def row_parallel(self, name: str, channels: range) -> Layer:
        """A layer applied to some of its input channels, summed over ranks. Only rank 0 adds the bias."""
        bias = self.tensor(f"{name}.bias") if self.group.rank == 0 and f"{name}.bias" in self.weights else None
        linear = Linear(self.tensor(f"{name}.weight", channels, dim=1), bias, decode=self.decode)
        group = self.group
        return lambda x: group.all_reduce(linear(x))

    def layer_norm(self, name: str, eps: float) -> Layer:
        weight, bias = self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias")
        return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=eps)

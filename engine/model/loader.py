"""Building one rank's layers from its slices of the checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from engine.checkpoint.weights import Weights
from engine.kernels.precision import Precision
from engine.parallel.group import Group

Layer = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Loader:
    weights: Weights
    group: Group
    precision: Precision
    decode: bool = True  # see `Linear`

    def tensor(self, name: str, part: range | None = None) -> torch.Tensor:
        return self.precision.placed(self.weights.read(name, part))

    def column_parallel(self, *parts: tuple[str, range]) -> Layer:
        """Some output channels of one or more layers that read the same input, as one matrix product."""

        def stacked(kind: str) -> torch.Tensor:
            return torch.cat([self.weights.read(f"{name}.{kind}", channels) for name, channels in parts])

        bias = self.precision.placed(stacked("bias")) if f"{parts[0][0]}.bias" in self.weights else None
        return self.precision.linear(stacked("weight"), bias, decode=self.decode)

    def row_parallel(self, name: str, channels: range) -> Layer:
        """A layer applied to some of its input channels, summed over ranks. Only rank 0 adds the bias."""
        bias = self.tensor(f"{name}.bias") if self.group.rank == 0 and f"{name}.bias" in self.weights else None
        linear = self.precision.linear(self.weights.read(f"{name}.weight", channels, 1), bias, decode=self.decode)
        group = self.group
        return lambda x: group.all_reduce(linear(x))

    def embedding_and_head(self, embedding: str, head: str | None, rows: range) -> tuple[torch.Tensor, Layer]:
        """Without a `head` of its own, the embedding is the head, and they share memory if the head's layout allows."""
        linear = self.precision.linear(self.weights.read(head or embedding, rows))
        if head is None and linear.plain_weight is not None:
            return linear.plain_weight, linear
        stored = self.weights.read(embedding, rows)
        return stored.clone() if self.precision.native else self.precision.placed(stored), linear

    def layer_norm(self, name: str, eps: float) -> Layer:
        weight, bias = self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias")
        return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=eps)

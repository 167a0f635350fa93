"""Building one rank's layers from its slices of the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import torch
import torch.nn.functional as F

from engine.checkpoint.adapters import Adapter
from engine.checkpoint.codes import Codes, stack
from engine.checkpoint.weights import Weights
from engine.kernels.precision import Precision
from engine.model.projection import Layer, Projection, low_rank_updates
from engine.parallel.group import Group


@dataclass(frozen=True)
class Loader:
    weights: Weights
    group: Group
    precision: Precision
    adapters: Sequence[Adapter] = ()
    decode: bool = True  # see `Linear`

    def tensor(self, name: str, part: range | None = None) -> torch.Tensor:
        return self.precision.placed(self.weights.read(name, part))

    def column_parallel(self, *parts: tuple[str, range | None], exact: bool = False) -> Projection:
        """Some output channels of one or more layers that read the same input, as one matrix product if they can be."""
        matrices = [self.weights.matrix(name, rows, exact=exact) for name, rows in parts]
        biases = [self.tensor(f"{name}.bias", rows) for name, rows in parts if f"{name}.bias" in self.weights]
        linear: Callable[..., Layer] = partial(self.precision.linear, decode=self.decode, exact=exact)
        if (whole := _stacked(matrices)) is not None:
            product = linear(whole, torch.cat(biases) if biases else None)
        else:  # a quantizer skipped some of them, or ordered their columns differently
            product = partial(_side_by_side, [linear(*pair) for pair in zip_longest(matrices, biases)])
        heights = [matrix.shape[0] for matrix in matrices]
        return Projection(product, low_rank_updates(self.adapters, parts, heights, None, self.precision))

    def row_parallel(self, name: str, channels: range, summed: bool = True) -> Projection:
        """A layer applied to some of its input channels, and then `summed` over ranks. Only rank 0 adds the bias."""
        bias = self.tensor(f"{name}.bias") if self.group.rank == 0 and f"{name}.bias" in self.weights else None
        matrix = self.weights.matrix(name, channels, 1)
        updates = low_rank_updates(self.adapters, [(name, None)], [matrix.shape[0]], channels, self.precision)
        return Projection(
            self.precision.linear(matrix, bias, decode=self.decode), updates, self.group if summed else None
        )

    def embedding_and_head(self, embedding: str, head: str, rows: range) -> tuple[torch.Tensor, Layer]:
        """Without a head of its own, the embedding is the head, and they share memory if the head's layout allows."""
        tied = f"{head}.weight" not in self.weights  # as in transformers, the files overrule the config
        linear = self.precision.linear(self.weights.matrix(embedding if tied else head, rows, exact=True))
        if tied and linear.plain_weight is not None:
            return linear.plain_weight, linear
        stored = self.weights.matrix(embedding, rows, exact=True)
        table = stored.dense() if isinstance(stored, Codes) else stored
        return table.clone() if self.precision.native else self.precision.placed(table), linear

    def norm(self, name: str, eps: float, rms: bool) -> Layer:
        weight = self.tensor(f"{name}.weight")
        if rms:
            return partial(F.rms_norm, normalized_shape=list(weight.shape), weight=weight, eps=eps)
        return partial(
            F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=self.tensor(f"{name}.bias"), eps=eps
        )


def _stacked(matrices: list[torch.Tensor | Codes]) -> torch.Tensor | Codes | None:
    if len(matrices) == 1:
        return matrices[0]
    quantized = [matrix for matrix in matrices if isinstance(matrix, Codes)]
    if not quantized:
        return torch.cat([matrix for matrix in matrices if isinstance(matrix, torch.Tensor)])
    return (
        stack(quantized) if len(quantized) == len(matrices) and all(map(quantized[0].stacks_with, quantized)) else None
    )


def _side_by_side(products: list[Layer], x: torch.Tensor) -> torch.Tensor:
    return torch.cat([product(x) for product in products], dim=1)

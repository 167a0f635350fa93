"""Building one rank's layers from its slices of the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, zip_longest

import torch

from engine.checkpoint.adapters import Adapter
from engine.checkpoint.quant.weight import AnyWeight, QuantizedWeight, stack
from engine.checkpoint.weights import Weights
from engine.kernels.precision import GroupedExperts, Precision
from engine.layers.linear import Layer, Projection, padded
from engine.layers.lora import FusedLayers, LoraSlots, low_rank_updates
from engine.layers.norm import Norm
from engine.parallel.group import Group
from engine.parallel.plan import aligned, scaled


@dataclass(frozen=True)
class Loader:
    weights: Weights
    group: Group
    precision: Precision
    adapters: Sequence[Adapter] = ()
    slots: LoraSlots | None = None
    decode: bool = True  # see `Linear`

    def tensor(self, name: str, part: range | None = None) -> torch.Tensor:
        return self.precision.placed(self.weights.read(name, part))

    def float32(self, name: str, part: range | None = None) -> torch.Tensor:
        return self.weights.read(name, part).to(self.precision.device, torch.float32, copy=True)

    def column_parallel(self, *parts: tuple[str, range | None], exact: bool = False, align: bool = False) -> Projection:
        """Load some output channels of one or more layers that read the same input, fused into one matmul if possible.

        With `align`, each layer's channels are padded with zeros on a GPU. The layer that reads them must `align` too.
        """
        by_layer = groupby(parts, key=lambda part: part[0])
        read = (matrix for name, run in by_layer for matrix in self._rows(name, [rows for _, rows in run], exact))
        matrices = [self._aligned(matrix, 0, align) for matrix in read]
        heights = [matrix.shape[0] for matrix in matrices]
        biases = [
            padded(self.tensor(f"{name}.bias", rows), height, 0)
            for (name, rows), height in zip(parts, heights, strict=True)
            if f"{name}.bias" in self.weights
        ]
        linear: Callable[..., Layer] = partial(self.precision.linear, decode=self.decode, exact=exact)
        if (whole := _stacked(matrices)) is not None:
            matmul = linear(whole, torch.cat(biases) if biases else None)
        else:  # a quantizer skipped some of them, or ordered their columns differently
            matmul = partial(_side_by_side, [linear(*pair) for pair in zip_longest(matrices, biases)])
        fused = FusedLayers(parts, heights, None, matrices[0].shape[1])
        return Projection(matmul, low_rank_updates(self.adapters, self.slots, fused, self.precision))

    def row_parallel(self, name: str, channels: range, summed: bool = True, align: bool = False) -> Projection:
        """Load some input channels of a layer. If `summed`, its output is all-reduced. Only rank 0 adds the bias."""
        bias = self.tensor(f"{name}.bias") if self.group.rank == 0 and f"{name}.bias" in self.weights else None
        matrix = self._aligned(self.weights.matrix(name, channels, 1), 1, align)
        fused = FusedLayers([(name, None)], [matrix.shape[0]], channels, matrix.shape[1])
        updates = low_rank_updates(self.adapters, self.slots, fused, self.precision)
        matmul = self.precision.linear(matrix, bias, decode=self.decode)
        return Projection(matmul, updates, self.group if summed else None)

    def grouped_experts(self, names: list[str], channels: range, per_token: int) -> GroupedExperts | None:
        """Load a layer's experts for the fused kernel. None without Triton, or if they are quantized differently."""
        if not self.precision.triton:
            return None
        read = self.weights.matrix
        gate_up = _stacked([read(f"{name}.{part}_proj", channels) for name in names for part in ("gate", "up")])
        down = _stacked([read(f"{name}.down_proj", channels, 1) for name in names])
        return None if gate_up is None or down is None else self.precision.experts(gate_up, down, per_token)

    def embedding_and_head(self, embedding: str, head: str, rows: range) -> tuple[torch.Tensor, Layer]:
        """If the checkpoint has no head, the embedding is the head. They share memory if the head's layout allows."""
        tied = f"{head}.weight" not in self.weights  # as in transformers, the files overrule the config
        linear = self.precision.linear(self.weights.matrix(embedding if tied else head, rows, exact=True))
        if tied and linear.plain_weight is not None:
            return linear.plain_weight, linear
        return self.embedding(embedding, rows), linear

    def embedding(self, name: str, rows: range) -> torch.Tensor:
        stored = self.weights.matrix(name, rows, exact=True)
        table = stored.dense() if isinstance(stored, QuantizedWeight) else stored
        return table.clone() if self.precision.native else self.precision.placed(table)

    def norm(self, name: str, eps: float, zero_centered: bool = False) -> Norm:
        if zero_centered:  # 1 + weight would lose most of the weight's bits in a 16-bit dtype
            return Norm(self.float32(f"{name}.weight") + 1, None, eps)
        bias = self.tensor(f"{name}.bias") if f"{name}.bias" in self.weights else None
        return Norm(self.tensor(f"{name}.weight"), bias, eps)

    def _rows(self, name: str, parts: list[range | None], exact: bool) -> list[AnyWeight]:
        """Several ranges of one layer's rows, in rising order. A quantized layer is unpacked only once for them all."""
        ranges = [rows for rows in parts if rows]
        if len(ranges) < max(2, len(parts)):
            return [self.weights.matrix(name, rows, exact=exact) for rows in parts]
        first = ranges[0].start
        whole = self.weights.matrix(name, range(first, ranges[-1].stop), exact=exact)
        if isinstance(whole, QuantizedWeight):
            return [whole.sliced(scaled(rows, 1, -first), 0) for rows in ranges]
        return [whole.narrow(0, rows.start - first, len(rows)) for rows in ranges]

    def _aligned(self, matrix: AnyWeight, dim: int, align: bool) -> AnyWeight:
        size = aligned(matrix.shape[dim]) if align and self.precision.triton else matrix.shape[dim]
        return matrix.padded(size, dim) if isinstance(matrix, QuantizedWeight) else padded(matrix, size, dim)


def _stacked(matrices: list[AnyWeight]) -> AnyWeight | None:
    if len(matrices) == 1:
        return matrices[0]
    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]
    if not quantized:
        return torch.cat([matrix for matrix in matrices if isinstance(matrix, torch.Tensor)])
    alike = len(quantized) == len(matrices) and all(map(quantized[0].stacks_with, quantized))
    return stack(quantized) if alike else None


def _side_by_side(matmuls: list[Layer], x: torch.Tensor) -> torch.Tensor:
    return torch.cat([matmul(x) for matmul in matmuls], dim=1)

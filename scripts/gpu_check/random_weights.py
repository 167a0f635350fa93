"""Random weights that are made on the device, so that a large model needs no disk and no time to load."""

import math

import torch

from engine.checkpoint.layout import OUTPUT_HEAD, expected_shapes, layers
from engine.checkpoint.quant.weight import AnyWeight, QuantizedWeight
from engine.checkpoint.spec import ModelSpec
from engine.checkpoint.weights import Weights
from engine.config import EngineConfig


class RandomWeights(Weights):
    """Quantized as the spec says, and scaled to keep activations near 1, as in a trained model."""

    def __init__(self, config: EngineConfig, spec: ModelSpec, device: torch.device) -> None:
        self._spec, self._on, self._shapes = spec, device, expected_shapes(spec)
        if spec.text.tied_embeddings:
            del self._shapes[f"{OUTPUT_HEAD}.weight"]
        self._matrices = {
            layer.name.format(copy) for layer in layers(spec) if layer.kind == "matrix" for copy in range(layer.copies)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str, part: range | None = None, dim: int = 0) -> torch.Tensor:
        whole = self._shapes[name]
        values = torch.empty(self._cut(whole, part, dim), dtype=torch.bfloat16, device=self._on)
        if values.is_meta:  # it has no values, and pretending to fill thousands of experts takes seconds
            return values
        if len(whole) == 1:
            return values.normal_(0 if name.endswith("bias") else 1, 0.1)
        return values.normal_(0, math.prod(whole[1:]) ** -0.5)

    def matrix(self, layer: str, part: range | None = None, dim: int = 0, exact: bool = False) -> AnyWeight:
        how, name = self._spec.quantization, f"{layer}.weight"
        if not how or layer not in self._matrices or how.skips(layer):
            return self.read(name, part, dim).flatten(1)
        (rows, columns), most = self._cut(self._shapes[name], part, dim), 2**how.bits
        groups = torch.arange(columns) // (how.group_size or max(1, columns))
        scales = torch.full(
            (rows, -(-columns // (how.group_size or max(1, columns)))), self._shapes[name][1] ** -0.5, device=self._on
        )
        if how.name == "fp8":
            values = torch.randn(rows, columns, dtype=torch.bfloat16, device=self._on)
            return QuantizedWeight("fp8", values.to(torch.float8_e4m3fn).view(torch.uint8), groups, scales)
        codes = torch.randint(1, most, (rows, columns), dtype=torch.uint8, device=self._on)
        if not how.affine:
            return QuantizedWeight("table4", codes, groups, scales, table=(torch.arange(16.0) - 8) / 4)
        return QuantizedWeight(
            "int4" if how.bits == 4 else "int8", codes, groups, scales * 4 / most, torch.full_like(scales, most // 2)
        )

    @staticmethod
    def _cut(shape: tuple[int, ...], part: range | None, dim: int) -> tuple[int, ...]:
        return shape if part is None else (*shape[:dim], len(part), *shape[dim + 1 :])

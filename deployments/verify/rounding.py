"""What `--quantize` does to a model's numbers, done to transformers' model in plain torch: the loss to be expected."""

from functools import partial

import torch
import torch.nn.functional as F

from engine.config import Quantize

_INT8_GROUP = 128


def imitate(model: torch.nn.Module, method: Quantize) -> None:
    """Weights are rounded at each call, since a streamed model holds them in another dtype between calls."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(_int8_product, layer)  # type: ignore[method-assign]


def _int8_product(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    x = torch.cat([_to_8_bits(group) for group in x.split(_INT8_GROUP, dim=-1)], dim=-1)
    return F.linear(x, _to_8_bits(layer.weight), layer.bias)


def _to_8_bits(values: torch.Tensor) -> torch.Tensor:
    scale = values.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
    return (values / scale).round() * scale

"""Rounds transformers' model as int8, FP8 activations and an FP8 KV cache do, to show the loss to expect."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from engine.checkpoint.layout import OUTPUT_HEAD, published_name
from engine.checkpoint.spec import Quantization

_INT8_GROUP = 128


def round_cache(model: Any, dtype: torch.dtype) -> None:
    largest = torch.finfo(dtype).max

    def rounded(update: Any, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return update(*(x.clamp(-largest, largest).to(dtype).to(x.dtype) for x in (keys, values)), *args, **kwargs)

    def wrap(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        cache = kwargs["cache" if "cache" in kwargs else "past_key_values"]  # transformers is renaming it
        cache.update = partial(rounded, partial(type(cache).update, cache))

    model.model.language_model.layers[0].register_forward_pre_hook(wrap, with_kwargs=True)


def round_inputs_to_fp8(model: torch.nn.Module, quantization: Quantization) -> None:
    """Rounds the inputs of the quantized layers, with one scale for each token."""

    def rounded(_: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
        x = args[0].float()
        scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-20) / torch.finfo(torch.float8_e4m3fn).max
        return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(args[0].dtype)

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != OUTPUT_HEAD and not quantization.skips(published_name(name)):
            layer.register_forward_pre_hook(rounded)


def round_products_to_int8(model: torch.nn.Module) -> None:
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

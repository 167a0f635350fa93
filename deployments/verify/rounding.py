"""What int8 and a narrow KV cache do to a model's numbers, done to transformers' model: the loss to be expected."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

_INT8_GROUP = 128


def round_cache(model: Any, dtype: torch.dtype) -> None:
    largest = torch.finfo(dtype).max

    def rounded(update: Any, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return update(*(x.clamp(-largest, largest).to(dtype).to(x.dtype) for x in (keys, values)), *args, **kwargs)

    def wrap(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        cache = kwargs["cache" if "cache" in kwargs else "past_key_values"]  # transformers is renaming it
        cache.update = partial(rounded, partial(type(cache).update, cache))

    model.model.language_model.layers[0].register_forward_pre_hook(wrap, with_kwargs=True)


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

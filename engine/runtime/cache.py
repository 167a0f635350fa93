"""Allocating what the layers' cache specs ask for."""

from collections.abc import Sequence

import torch

from engine.layers.cache import CacheSpec
from engine.layers.step import LayerCache


def allocate_caches(
    specs: Sequence[CacheSpec], pages: int, page_size: int, states: int, dtype: torch.dtype, device: torch.device
) -> list[LayerCache]:
    """`pages` includes the scratch page, to which padding writes."""
    # On a CPU, empty tensors take no memory until written. A GPU needs zeros: FlashAttention may read past the end.
    blank = torch.empty if device.type == "cpu" else torch.zeros
    return [
        LayerCache(
            tuple(blank((pages, page_size, *shape), dtype=dtype, device=device) for shape in spec.per_token),
            tuple(blank((states, *shape), dtype=torch.float32, device=device) for shape in spec.per_sequence),
        )
        for spec in specs
    ]

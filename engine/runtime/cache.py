"""Allocating what the layers' cache specs ask for."""

from collections.abc import Sequence

import torch

from engine.layers.cache import CacheSpec
from engine.layers.step import LayerCache


def allocate_caches(
    specs: Sequence[CacheSpec], pages: int, page_size: int, num_requests: int, dtype: torch.dtype, device: torch.device
) -> list[LayerCache]:
    """`pages` and `num_requests` include the scratch ones, which take the writes of padding."""
    # A CPU commits memory only as pages are written. FlashAttention may read past a sequence's end.
    blank = torch.empty if device.type == "cpu" else torch.zeros
    return [
        LayerCache(
            tuple(blank((pages, page_size, *shape), dtype=dtype, device=device) for shape in spec.per_token),
            tuple(
                torch.zeros((num_requests, *shape), dtype=torch.float32, device=device) for shape in spec.per_sequence
            ),
        )
        for spec in specs
    ]

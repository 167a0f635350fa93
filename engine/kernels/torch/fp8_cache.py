"""Writing to a KV cache that has fewer bits than the activations."""

import torch
from torch import Tensor

from engine.kernels.contract import HeadNorm, RopeAndCache


def casting_to_cache_dtype(rope_and_cache: RopeAndCache) -> RopeAndCache:
    """Wrap any back end's kernel so that it writes to a temporary page, which is then cast into the cache."""

    def run(
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        key_pages: Tensor,
        value_pages: Tensor,
        slots: Tensor,
        norm: HeadNorm | None,
    ) -> Tensor:
        wide = qkv.new_empty(2, 1, len(qkv), *key_pages.shape[2:])
        queries = rope_and_cache(qkv, cos, sin, wide[0], wide[1], torch.arange(len(qkv), device=qkv.device), norm)
        largest = torch.finfo(key_pages.dtype).max  # larger values would become NaN in e4m3
        rounded = as_bytes(wide.clamp_(-largest, largest).to(key_pages.dtype))
        for pages, new in zip((key_pages, value_pages), rounded, strict=True):
            as_bytes(pages).flatten(0, 1).index_copy_(0, slots, new[0])
        return queries

    return run


def as_bytes(tensor: Tensor) -> Tensor:
    """torch's indexing kernels do not take 8-bit floats."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor

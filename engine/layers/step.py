"""What a layer of the decoder is given in a step, beside its input."""

from typing import NamedTuple

import torch

from engine.kernels.contract import Kernels, PagedAttention, Rotation
from engine.layers.linear import RowAdapters


class LayerCache(NamedTuple):
    """The tensors of a layer's `CacheSpec`."""

    pages: tuple[torch.Tensor, ...]  # each [pages, page_size, *shape]
    states: tuple[torch.Tensor, ...]  # each [max_batch_size + 1, *shape]


class Step(NamedTuple):
    """The inputs that all layers share in one step."""

    kernels: Kernels
    rotation: Rotation
    slots: torch.Tensor  # each token's slot in the KV cache
    request_indices: torch.Tensor  # each sequence's row in `LayerCache.states`
    attend: PagedAttention
    adapters: RowAdapters

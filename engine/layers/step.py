"""What a layer of the decoder is given in a step, beside its input."""

from typing import NamedTuple

import torch

from engine.kernels.contract import GatedDelta, Kernels, PagedAttention, Rotation
from engine.layers.linear import RowAdapters


class LayerCache(NamedTuple):
    """The tensors of a layer's `CacheSpec`."""

    pages: tuple[torch.Tensor, ...]  # each [pages, page_size, *shape]
    states: tuple[torch.Tensor, ...]  # each [num_states, *shape]


class Step(NamedTuple):
    """The inputs that all layers share in one step."""

    kernels: Kernels
    rotation: Rotation
    slots: torch.Tensor  # each token's slot in the KV cache
    attend: PagedAttention
    gated_delta: GatedDelta | None  # None if the model has no such layers
    adapters: RowAdapters

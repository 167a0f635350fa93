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
    """What all layers share."""

    kernels: Kernels
    rotation: Rotation
    slots: torch.Tensor  # [T]: each token's place among the pages
    request_indices: torch.Tensor  # [S]: each sequence's row of the states
    attend: PagedAttention
    adapters: RowAdapters

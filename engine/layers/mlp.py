"""The decoder's feed-forward branch, a gated MLP."""

import torch

from engine.kernels.contract import Kernels
from engine.layers.linear import RowAdapters
from engine.layers.loader import Loader


class Mlp:
    capturable = True

    def __init__(self, load: Loader, name: str, channels: range, summed: bool = True) -> None:
        self.gate_up = load.column_parallel((f"{name}.gate_proj", channels), (f"{name}.up_proj", channels))
        self.down = load.row_parallel(f"{name}.down_proj", channels, summed)

    def __call__(self, x: torch.Tensor, kernels: Kernels, adapters: RowAdapters) -> torch.Tensor:
        return self.down(kernels.silu_mul(self.gate_up(x, adapters)), adapters)

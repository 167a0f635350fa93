"""The decoder's feed-forward branch: one gated MLP, or a mixture of many."""

import torch

from engine.checkpoint.spec import Experts
from engine.kernels.contract import Kernels
from engine.model.loader import Loader
from engine.model.projection import RowAdapters


class Mlp:
    def __init__(self, load: Loader, name: str, channels: range, summed: bool = True) -> None:
        self.gate_up = load.column_parallel((f"{name}.gate_proj", channels), (f"{name}.up_proj", channels))
        self.down = load.row_parallel(f"{name}.down_proj", channels, summed)

    def __call__(self, x: torch.Tensor, kernels: Kernels, adapters: RowAdapters) -> torch.Tensor:
        return self.down(kernels.silu_mul(self.gate_up(x, adapters)), adapters)


class Mixture:
    """Each rank has some channels of every expert, so the choice does not change its share of the work.

    The host reads which experts were chosen, so this cannot be captured in a graph.
    """

    def __init__(self, load: Loader, name: str, spec: Experts, channels: range) -> None:
        self.per_token, self.group = spec.per_token, load.group
        self.router = load.column_parallel((f"{name}.gate", None), exact=True)
        self.experts = [Mlp(load, f"{name}.experts.{i}", channels, summed=False) for i in range(spec.count)]

    def __call__(self, x: torch.Tensor, kernels: Kernels, adapters: RowAdapters) -> torch.Tensor:
        shares, chosen = self.router(x, adapters).softmax(dim=1, dtype=torch.float32).topk(self.per_token)
        shares /= shares.sum(dim=1, keepdim=True)
        experts, order = chosen.flatten().sort(stable=True)
        used, counts = torch.stack(experts.unique_consecutive(return_counts=True)).tolist()
        rows_and_shares = (order // self.per_token).split(counts), shares.flatten()[order, None].split(counts)
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert, rows, share in zip(used, *rows_and_shares, strict=True):
            theirs = None if adapters is None else adapters[rows]
            y.index_add_(0, rows, self.experts[expert](x.index_select(0, rows), kernels, theirs) * share)
        return self.group.all_reduce(y.to(x.dtype))

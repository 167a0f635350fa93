"""A mixture of experts: a router sends each token to a few of many MLPs."""

import torch

from engine.checkpoint.spec import Experts
from engine.kernels.contract import Kernels
from engine.layers.linear import RowAdapters
from engine.layers.loader import Loader
from engine.layers.mlp import Mlp
from engine.parallel.plan import Slice


class MoE:
    """Every expert is split across all ranks, so the ranks have equal work whichever experts the router picks."""

    def __init__(self, load: Loader, name: str, spec: Experts, shard: Slice) -> None:
        self.per_token, self.group, channels = spec.per_token, load.group, shard.expert_mlp
        self.router = load.column_parallel((f"{name}.gate", None), exact=True)
        names = [f"{name}.experts.{i}" for i in range(spec.count)] if channels else []
        self.grouped = load.grouped_experts(names, channels, spec.per_token) if names else None
        self.separate = [] if self.grouped else [Mlp(load, expert, channels, summed=False) for expert in names]
        self.shared = None
        if shard.shared_mlp:
            self.shared = Mlp(load, f"{name}.shared_expert", shard.shared_mlp, summed=False)
            self.shared_gate = load.column_parallel((f"{name}.shared_expert_gate", None), exact=True)

    @property
    def capturable(self) -> bool:
        return not self.separate

    def __call__(self, x: torch.Tensor, kernels: Kernels, adapters: RowAdapters) -> torch.Tensor:
        if self.grouped:
            y = self.grouped(x, self.router(x, adapters))
        elif self.separate:
            y = self._one_by_one(x, self.router(x, adapters), kernels)
        else:
            y = torch.zeros_like(x)
        if self.shared:
            y.addcmul_(self.shared(x, kernels, adapters), self.shared_gate(x, adapters).sigmoid_())
        return self.group.all_reduce(y)

    def _one_by_one(self, x: torch.Tensor, logits: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """Run the chosen experts in turn. The host must read the choice, which on a GPU rules out graphs."""
        shares, chosen = logits.softmax(dim=1, dtype=torch.float32).topk(self.per_token)
        shares /= shares.sum(dim=1, keepdim=True)
        experts, order = chosen.flatten().sort(stable=True)
        used, counts = torch.stack(experts.unique_consecutive(return_counts=True)).tolist()
        rows_and_shares = (order // self.per_token).split(counts), shares.flatten()[order, None].split(counts)
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert, rows, share in zip(used, *rows_and_shares, strict=True):
            y.index_add_(0, rows, self.separate[expert](x.index_select(0, rows), kernels, None) * share)
        return y.to(x.dtype)

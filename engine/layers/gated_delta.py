"""The decoder's linear attention branch: Gated DeltaNet (arXiv:2412.06464), whose state has a fixed size."""

import torch

from engine.checkpoint.spec import LinearAttention
from engine.kernels.contract import DeltaWeights
from engine.layers.loader import Loader
from engine.layers.step import LayerCache, Step
from engine.parallel.plan import scaled


class GatedDeltaNet:
    """A rank has whole key heads, with the value heads that they serve, so no state crosses ranks."""

    def __init__(self, load: Loader, name: str, spec: LinearAttention, key_heads: range, eps: float) -> None:
        heads, all_keys = scaled(key_heads, spec.value_heads // spec.key_heads), spec.key_heads * spec.key_size
        values = scaled(heads, spec.value_size)
        q, k = (scaled(key_heads, spec.key_size, offset) for offset in (0, all_keys))
        qkv = [q, k, scaled(values, 1, 2 * all_keys)]
        self.has_heads = bool(key_heads)
        self.qkvz = load.column_parallel(
            *((f"{name}.in_proj_qkv", rows) for rows in qkv), (f"{name}.in_proj_z", values)
        )
        self.ba = load.column_parallel((f"{name}.in_proj_b", heads), (f"{name}.in_proj_a", heads), exact=True)
        self.weights = DeltaWeights(
            conv=torch.cat([load.float32(f"{name}.conv1d.weight", rows)[:, 0].T for rows in qkv], dim=1).contiguous(),
            rate=load.float32(f"{name}.A_log", heads).exp(),
            dt_bias=load.float32(f"{name}.dt_bias", heads),
            norm=load.float32(f"{name}.norm.weight"),
            eps=eps,
        )
        self.out = load.row_parallel(f"{name}.out_proj", values)

    def __call__(self, x: torch.Tensor, cache: LayerCache, step: Step) -> torch.Tensor:
        """Returns the concatenated heads, [T, heads * value_size]. The caller applies `out` to the rows it needs."""
        if not self.has_heads:
            return x.new_empty(len(x), 0)
        assert step.gated_delta
        return step.gated_delta(self.qkvz(x, step.adapters), self.ba(x, step.adapters), self.weights, *cache.states)

"""The decoder's attention branch: grouped-query attention with M-RoPE, over the paged cache."""

import torch

from engine.checkpoint.spec import TextSpec
from engine.kernels.contract import HeadNorm
from engine.layers.loader import Loader
from engine.layers.step import LayerCache, Step
from engine.parallel.plan import Slice, scaled


class Attention:
    def __init__(self, load: Loader, name: str, spec: TextSpec, shard: Slice) -> None:
        self.head_size = size = spec.head_size
        q, kv = scaled(shard.heads, size), scaled(shard.kv_heads, size)
        queries, self.gate = [(f"{name}.q_proj", q)], None
        if spec.attention_gate:  # in `q_proj`, each head's query rows are followed by its gate's
            halves = [(f"{name}.q_proj", scaled(range(i, i + 1), size)) for i in scaled(shard.heads, 2)]
            queries, self.gate = halves[::2], load.column_parallel(*halves[1::2])
        self.qkv = load.column_parallel(*queries, (f"{name}.k_proj", kv), (f"{name}.v_proj", kv))
        self.qk_norm = None
        if spec.qk_norm:
            q_norm, k_norm = (load.norm(f"{name}.{n}_norm", spec.norm_eps, spec.zero_centered_norms) for n in "qk")
            weight = torch.stack([q_norm.weight] * len(shard.heads) + [k_norm.weight] * len(shard.kv_heads))
            self.qk_norm = HeadNorm(weight, spec.norm_eps)
        self.out = load.row_parallel(f"{name}.o_proj", q)

    def __call__(self, x: torch.Tensor, cache: LayerCache, step: Step) -> torch.Tensor:
        """Returns the concatenated heads, [T, heads * head_size]. The caller applies `out` to the rows it needs."""
        keys, values = cache.pages
        qkv = self.qkv(x, step.adapters).view(x.shape[0], -1, self.head_size)
        queries = step.kernels.rope_and_cache(qkv, *step.rotation, keys, values, step.slots, self.qk_norm)
        del qkv
        heads = step.attend(queries, keys, values).flatten(1)
        return heads.mul_(self.gate(x, step.adapters).sigmoid_()) if self.gate else heads

"""The decoder's attention branch: grouped-query attention with M-RoPE, over the paged cache."""

import torch

from engine.checkpoint.spec import TextSpec
from engine.kernels.contract import HeadNorm
from engine.layers.loader import Loader
from engine.layers.step import LayerCache, Step
from engine.parallel.plan import Slice, scaled


class Attention:
    def __init__(self, load: Loader, name: str, spec: TextSpec, shard: Slice) -> None:
        self.head_size = spec.head_size
        q, kv = scaled(shard.heads, spec.head_size), scaled(shard.kv_heads, spec.head_size)
        self.qkv = load.column_parallel((f"{name}.q_proj", q), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv))
        self.qk_norm = None
        if spec.qk_norm:
            norms = (("q_norm", shard.heads), ("k_norm", shard.kv_heads))
            weight = torch.cat([load.tensor(f"{name}.{norm}.weight").expand(len(heads), -1) for norm, heads in norms])
            self.qk_norm = HeadNorm(weight, spec.norm_eps)
        self.out = load.row_parallel(f"{name}.o_proj", q)

    def __call__(self, x: torch.Tensor, cache: LayerCache, step: Step) -> torch.Tensor:
        """Returns the concatenated heads, [T, heads * head_size]. The caller applies `out` to the rows it needs."""
        keys, values = cache.pages
        x = self.qkv(x, step.adapters).view(x.shape[0], -1, self.head_size)
        x = step.kernels.rope_and_cache(x, *step.rotation, keys, values, step.slots, self.qk_norm)
        return step.attend(x, keys, values).flatten(1)

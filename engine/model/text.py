"""The decoder with M-RoPE, over a flat batch of tokens and a paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD
from engine.checkpoint.spec import TextSpec
from engine.kernels.contract import Kernels, PagedAttention, PagedLayout, Rotation
from engine.model.loader import Loader
from engine.model.mlp import Mixture, Mlp
from engine.model.projection import RowAdapters
from engine.model.rope import Rope, frequencies, gain
from engine.parallel.plan import ShardPlan, Slice, scaled


@dataclass(frozen=True)
class Batch:
    """Everything that the decoder reads: T tokens of S sequences, end to end."""

    token_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T, 3]
    slots: torch.Tensor  # [T]: where in the cache each token's key and value go
    layout: PagedLayout
    # (first row, [rows, levels * hidden]). The first level replaces the embedding; the others follow the first layers.
    images: list[tuple[int, torch.Tensor]]
    adapters: RowAdapters = None


class _Step(NamedTuple):
    """What all layers share in one step."""

    kernels: Kernels
    rotation: Rotation
    slots: torch.Tensor
    attend: PagedAttention
    adapters: RowAdapters


class DecoderLayer:
    def __init__(self, load: Loader, index: int, spec: TextSpec, mine: Slice) -> None:
        self.head_size, self.eps = spec.head_size, spec.norm_eps
        q, kv = scaled(mine.heads, spec.head_size), scaled(mine.kv_heads, spec.head_size)
        name = f"model.layers.{index}"
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.attention_norm = load.tensor(f"{name}.input_layernorm.weight")
        self.qkv = load.column_parallel((f"{attn}.q_proj", q), (f"{attn}.k_proj", kv), (f"{attn}.v_proj", kv))
        self.qk_norm = None  # [heads + kv_heads, head_size]
        if spec.qk_norm:
            norms = (("q_norm", mine.heads), ("k_norm", mine.kv_heads))
            self.qk_norm = torch.cat([load.tensor(f"{attn}.{n}.weight").expand(len(heads), -1) for n, heads in norms])
        self.out = load.row_parallel(f"{attn}.o_proj", q)
        self.mlp_norm = load.tensor(f"{name}.post_attention_layernorm.weight")
        experts = spec.experts_in(index)
        self.mlp = Mixture(load, mlp, experts, mine.expert_mlp) if experts else Mlp(load, mlp, mine.mlp)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor, cache: torch.Tensor, step: _Step) -> torch.Tensor:
        """`x` is the last branch's output, which the next norm adds to `residual`. Returns this layer's."""
        kernels, (key_pages, value_pages) = step.kernels, cache.unbind()
        x = kernels.add_rms_norm(x, residual, self.attention_norm, self.eps)
        x = self.qkv(x, step.adapters).view(x.shape[0], -1, self.head_size)
        if self.qk_norm is not None:
            qk = x[:, : self.qk_norm.shape[0]]
            torch.mul(F.rms_norm(qk, [self.head_size], eps=self.eps), self.qk_norm, out=qk)
        x = kernels.rope_and_cache(x, *step.rotation, key_pages, value_pages, step.slots)
        x = self.out(step.attend(x, key_pages, value_pages).flatten(1), step.adapters)
        x = kernels.add_rms_norm(x, residual, self.mlp_norm, self.eps)
        return self.mlp(x, kernels, step.adapters)


class TextDecoder:
    def __init__(self, load: Loader, spec: TextSpec, plan: ShardPlan) -> None:
        mine, scaling = plan[load.group.rank], spec.rope_scaling
        self.group, self.eps, self.dtype = load.group, spec.norm_eps, load.precision.dtype
        self.vocab, self.vocab_widths = mine.vocab, [len(other.vocab) for other in plan]
        turning = frequencies(spec.head_size // 2, spec.rope_theta, scaling)
        self.rope = Rope(turning, spec.rope_axes, load.precision.device, gain(scaling))
        self.embedding, self.head = load.embedding_and_head(EMBEDDING, OUTPUT_HEAD, mine.vocab)
        self.layers = [DecoderLayer(load, i, spec, mine) for i in range(spec.num_layers)]
        self.norm = load.tensor("model.norm.weight")

    def __call__(self, batch: Batch, cache: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """Hidden states [T, hidden]. `cache` is [layers, 2, pages, page_size, kv_heads, head_size]."""
        x = self._embed(batch.token_ids)
        images = [(slice(row, row + len(features)), features.split(x.shape[1], 1)) for row, features in batch.images]
        for rows, levels in images:
            x[rows] = levels[0]
        attention = kernels.decode if batch.layout.max_query_length == 1 else kernels.prefill
        step = _Step(kernels, self.rope(batch.positions), batch.slots.long(), attention(batch.layout), batch.adapters)
        residual = torch.zeros_like(x)
        for level, (layer, layer_cache) in enumerate(zip(self.layers, cache, strict=True), 1):
            x = layer(x, residual, layer_cache, step)
            for rows, levels in images:
                if level < len(levels):
                    x[rows] += levels[level]
        return kernels.add_rms_norm(x, residual, self.norm, self.eps)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor | None:
        """[rows, vocab] on rank 0, None on the others."""
        return self.group.gather_columns(self.head(hidden), self.vocab_widths)

    def _embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self.group.size == 1:
            return F.embedding(token_ids, self.embedding).to(self.dtype)
        local = token_ids - self.vocab.start
        clamped = local.clamp(0, len(self.vocab) - 1)
        rows = F.embedding(clamped, self.embedding).to(self.dtype).masked_fill_((local != clamped)[:, None], 0)
        return self.group.all_reduce(rows)

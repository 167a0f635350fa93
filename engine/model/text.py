"""The decoder with M-RoPE, over a flat batch of tokens and a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD
from engine.checkpoint.spec import TextSpec
from engine.kernels.contract import Kernels, PagedLayout
from engine.layers.attention import Attention
from engine.layers.experts import MoE
from engine.layers.linear import RowAdapters
from engine.layers.loader import Loader
from engine.layers.mlp import Mlp
from engine.layers.rope import Rope, frequencies, gain
from engine.layers.step import LayerCache, Step
from engine.parallel.plan import ShardPlan, Slice


@dataclass(frozen=True)
class Batch:
    """Everything that the decoder reads: T tokens of S sequences, end to end."""

    token_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T, 3]
    slots: torch.Tensor  # [T]: where in the cache each token's key and value go
    request_indices: torch.Tensor  # [S]
    layout: PagedLayout
    # Each is (first row, features [rows, levels * hidden]). The first level replaces the token embeddings. The others
    # are DeepStack features, which are added to the outputs of the first layers.
    images: list[tuple[int, torch.Tensor]]
    adapters: RowAdapters = None
    sampled_rows: torch.Tensor | None = None  # the rows whose hidden states are wanted, or None for all


class DecoderLayer:
    def __init__(self, load: Loader, index: int, spec: TextSpec, shard: Slice) -> None:
        name, experts = f"model.layers.{index}", spec.experts_in(index)
        self.attention_norm = load.norm(f"{name}.input_layernorm", spec.norm_eps)
        self.attention = Attention(load, f"{name}.self_attn", spec, shard)
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm", spec.norm_eps)
        mlp = f"{name}.mlp"
        self.mlp = MoE(load, mlp, experts, shard.expert_mlp) if experts else Mlp(load, mlp, shard.mlp)

    def __call__(
        self, x: torch.Tensor, residual: torch.Tensor, cache: LayerCache, step: Step, rows: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The first norm adds `x`, the previous branch's output, to `residual`. Returns the next two, for `rows`."""
        kernels, adapters = step.kernels, step.adapters
        x = self.attention(self.attention_norm.add(x, residual, kernels), cache, step)
        if rows is not None:
            x, residual = x.index_select(0, rows), residual.index_select(0, rows)
            adapters = None if adapters is None else adapters.index_select(0, rows)
        x = self.mlp_norm.add(self.attention.out(x, adapters), residual, kernels)
        return self.mlp(x, kernels, adapters), residual


class TextDecoder:
    def __init__(self, load: Loader, spec: TextSpec, plan: ShardPlan) -> None:
        shard, scaling = plan[load.group.rank], spec.rope_scaling
        self.group, self.dtype = load.group, load.precision.dtype
        self.vocab, self.vocab_widths = shard.vocab, [len(other.vocab) for other in plan]
        turning = frequencies(spec.head_size // 2, spec.rope_theta, scaling)
        self.rope = Rope(turning, spec.rope_axes, load.precision.device, gain(scaling))
        self.embedding, self.head = load.embedding_and_head(EMBEDDING, OUTPUT_HEAD, shard.vocab)
        self.layers = [DecoderLayer(load, i, spec, shard) for i in range(spec.num_layers)]
        self.norm = load.norm("model.norm", spec.norm_eps)

    @property
    def capturable(self) -> bool:
        return all(layer.mlp.capturable for layer in self.layers)

    def __call__(self, batch: Batch, caches: Sequence[LayerCache], kernels: Kernels) -> torch.Tensor:
        """The hidden states of the sampled rows, [rows, hidden]."""
        x = self._embed(batch.token_ids)
        images = [(slice(row, row + len(features)), features.split(x.shape[1], 1)) for row, features in batch.images]
        for rows, levels in images:
            x[rows] = levels[0]
        attend = (kernels.prefill if batch.layout.num_prefills else kernels.decode)(batch.layout)
        step = Step(
            kernels, self.rope(batch.positions), batch.slots.long(), batch.request_indices, attend, batch.adapters
        )
        residual = torch.zeros_like(x)
        for level, (layer, cache) in enumerate(zip(self.layers[:-1], caches, strict=False), 1):
            x, residual = layer(x, residual, cache, step)
            for rows, levels in images:
                if level < len(levels):
                    x[rows] += levels[level]
        # Later steps need only the last layer's keys and values, so the rest of it runs only on the sampled rows.
        x, residual = self.layers[-1](x, residual, caches[-1], step, batch.sampled_rows)
        return self.norm.add(x, residual, kernels)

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

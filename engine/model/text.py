"""The decoder with M-RoPE, over a flat batch of tokens, with a paged KV cache and a pool of recurrent states."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD
from engine.checkpoint.spec import Experts, LinearAttention, TextSpec
from engine.kernels.contract import Kernels, PagedLayout, StateLayout
from engine.layers.attention import Attention
from engine.layers.experts import MoE
from engine.layers.gated_delta import GatedDeltaNet
from engine.layers.linear import Layer, RowAdapters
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
    layout: PagedLayout
    states: StateLayout | None  # None if the model has no recurrent layers
    # Each is (first row, features [rows, levels * hidden]). The first level replaces the token embeddings. The others
    # are DeepStack features, which are added to the outputs of the first layers.
    images: list[tuple[int, torch.Tensor]]
    adapters: RowAdapters = None
    sampled_rows: torch.Tensor | None = None  # the rows whose hidden states are wanted, or None for all


class DecoderLayer:
    def __init__(
        self,
        load: Loader,
        name: str,
        spec: TextSpec,
        shard: Slice,
        linear: LinearAttention | None,
        experts: Experts | None,
    ) -> None:
        self.attention_norm, self.mlp_norm = (
            load.norm(f"{name}.{norm}_layernorm", spec.norm_eps, spec.zero_centered_norms)
            for norm in ("input", "post_attention")
        )
        self.attention = (
            GatedDeltaNet(load, f"{name}.linear_attn", linear, shard.linear_heads, spec.norm_eps)
            if linear
            else Attention(load, f"{name}.self_attn", spec, shard)
        )
        self.mlp = MoE(load, f"{name}.mlp", experts, shard) if experts else Mlp(load, f"{name}.mlp", shard.mlp)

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
    def __init__(self, load: Loader, spec: TextSpec, plan: ShardPlan, generates: bool = True) -> None:
        shard, scaling = plan[load.group.rank], spec.rope_scaling
        self.group, self.dtype = load.group, load.precision.dtype
        self.vocab, self.vocab_widths = shard.vocab, [len(other.vocab) for other in plan]
        turning = frequencies(spec.rotary_size // 2, spec.rope_theta, scaling)
        self.rope = Rope(turning, spec.rope_axes, load.precision.device, gain(scaling))
        self.head: Layer | None
        self.embedding, self.head = (
            load.embedding_and_head(EMBEDDING, OUTPUT_HEAD, shard.vocab)
            if generates
            else (load.embedding(EMBEDDING, shard.vocab), None)
        )
        self.layers = [
            DecoderLayer(load, f"model.layers.{i}", spec, shard, spec.linear_attention_in(i), spec.experts_in(i))
            for i in range(spec.num_layers)
        ]
        self.norm = load.norm("model.norm", spec.norm_eps, spec.zero_centered_norms)

    @property
    def capturable(self) -> bool:
        return all(layer.mlp.capturable for layer in self.layers)

    def __call__(self, batch: Batch, caches: Sequence[LayerCache], kernels: Kernels) -> torch.Tensor:
        """The hidden states of the sampled rows, [rows, hidden]."""
        x, step = self.embed(batch), self.step(batch, kernels)
        images = [(slice(row, row + len(features)), features.split(x.shape[1], 1)) for row, features in batch.images]
        residual = torch.zeros_like(x)
        for level, (layer, cache) in enumerate(zip(self.layers[:-1], caches, strict=False), 1):
            x, residual = layer(x, residual, cache, step)
            for rows, levels in images:
                if level < len(levels):
                    x[rows] += levels[level]
        # Later steps need only the last layer's cache, so the rest of it runs only on the sampled rows.
        x, residual = self.layers[-1](x, residual, caches[len(self.layers) - 1], step, batch.sampled_rows)
        return self.norm.add(x, residual, kernels)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor | None:
        """[rows, vocab] on rank 0, None on the others."""
        assert self.head
        return self.group.gather_columns(self.head(hidden), self.vocab_widths)

    def embed(self, batch: Batch) -> torch.Tensor:
        """[T, hidden]: the tokens' embeddings, with image features in their places."""
        x = self._look_up(batch.token_ids)
        for row, features in batch.images:
            x[row : row + len(features)] = features[:, : x.shape[1]]
        return x

    def step(self, batch: Batch, kernels: Kernels) -> Step:
        prefills = batch.layout.num_prefills
        attend = (kernels.prefill if prefills else kernels.decode)(batch.layout)
        delta = kernels.delta_prefill if prefills else kernels.delta_decode
        gated_delta = delta(batch.states) if delta and batch.states else None
        return Step(kernels, self.rope(batch.positions), batch.slots.long(), attend, gated_delta, batch.adapters)

    def _look_up(self, token_ids: torch.Tensor) -> torch.Tensor:
        if self.group.size == 1:
            return F.embedding(token_ids, self.embedding).to(self.dtype)
        local = token_ids - self.vocab.start
        clamped = local.clamp(0, len(self.vocab) - 1)
        rows = F.embedding(clamped, self.embedding).to(self.dtype).masked_fill_((local != clamped)[:, None], 0)
        return self.group.all_reduce(rows)

"""The Qwen2 decoder with M-RoPE, over a flat batch of tokens and a paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.checkpoint.layout import EMBEDDING, OUTPUT_HEAD
from engine.checkpoint.spec import TextSpec
from engine.kernels.contract import Kernels, PagedAttention, PagedLayout, Rotation
from engine.model.loader import Loader
from engine.model.rope import Rope, frequencies
from engine.parallel.plan import ShardPlan, Slice, scaled


@dataclass(frozen=True)
class Batch:
    """Everything that the decoder reads: T tokens of S sequences, end to end."""

    token_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T, 3]
    slots: torch.Tensor  # [T]: where in the cache each token's key and value go
    layout: PagedLayout
    images: list[tuple[int, torch.Tensor]]  # (first row, [rows, hidden]): features that replace embeddings


class _Step(NamedTuple):
    """What all layers share in one step."""

    kernels: Kernels
    rotation: Rotation
    slots: torch.Tensor
    attend: PagedAttention


class DecoderLayer:
    def __init__(self, load: Loader, name: str, spec: TextSpec, mine: Slice) -> None:
        self.head_size, self.eps = spec.head_size, spec.norm_eps
        q, kv = scaled(mine.heads, spec.head_size), scaled(mine.kv_heads, spec.head_size)
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.attention_norm = load.tensor(f"{name}.input_layernorm.weight")
        self.qkv = load.column_parallel((f"{attn}.q_proj", q), (f"{attn}.k_proj", kv), (f"{attn}.v_proj", kv))
        self.out = load.row_parallel(f"{attn}.o_proj", q)
        self.mlp_norm = load.tensor(f"{name}.post_attention_layernorm.weight")
        self.gate_up = load.column_parallel((f"{mlp}.gate_proj", mine.mlp), (f"{mlp}.up_proj", mine.mlp))
        self.down = load.row_parallel(f"{mlp}.down_proj", mine.mlp)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor, cache: torch.Tensor, step: _Step) -> torch.Tensor:
        """`x` is the last branch's output, which the next norm adds to `residual`. Returns this layer's."""
        kernels, (key_pages, value_pages) = step.kernels, cache.unbind()
        x = kernels.add_rms_norm(x, residual, self.attention_norm, self.eps)
        x = self.qkv(x).view(len(x), -1, self.head_size)
        x = kernels.rope_and_cache(x, *step.rotation, key_pages, value_pages, step.slots)
        x = self.out(step.attend(x, key_pages, value_pages).flatten(1))
        x = kernels.add_rms_norm(x, residual, self.mlp_norm, self.eps)
        return self.down(kernels.silu_mul(self.gate_up(x)))


class TextDecoder:
    def __init__(self, load: Loader, spec: TextSpec, plan: ShardPlan) -> None:
        mine = plan[load.group.rank]
        self.group, self.eps = load.group, spec.norm_eps
        self.vocab, self.vocab_widths = mine.vocab, [len(other.vocab) for other in plan]
        self.dtype, device = load.precision.dtype, load.precision.device
        self.rope = Rope(frequencies(spec.head_size // 2, spec.rope_theta), spec.rope_sections, device)
        # As in transformers, a head in the files is used even if the config says that it is tied.
        head = OUTPUT_HEAD if OUTPUT_HEAD in load.weights else None
        self.embedding, self.head = load.embedding_and_head(EMBEDDING, head, mine.vocab)
        self.layers = [DecoderLayer(load, f"model.layers.{i}", spec, mine) for i in range(spec.num_layers)]
        self.norm = load.tensor("model.norm.weight")

    def __call__(self, batch: Batch, cache: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        """Hidden states [T, hidden]. `cache` is [layers, 2, pages, page_size, kv_heads, head_size]."""
        x = self._embed(batch.token_ids)
        for row, features in batch.images:
            x[row : row + len(features)] = features
        attention = kernels.decode if batch.layout.max_query_length == 1 else kernels.prefill
        step = _Step(kernels, self.rope(batch.positions), batch.slots.long(), attention(batch.layout))
        residual = torch.zeros_like(x)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer(x, residual, layer_cache, step)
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

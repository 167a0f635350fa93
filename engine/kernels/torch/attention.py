"""Attention by torch's `scaled_dot_product_attention`: the last resort on any device.

It reads the layout on the host, so it cannot be captured in a graph.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from engine.kernels.contract import ImageAttention, PagedAttention, PagedLayout
from engine.kernels.torch.fp8_cache import as_bytes

GATHER_TOKENS = 32768  # the most cached tokens that are copied out at once, unless one sequence has more


def paged(layout: PagedLayout) -> PagedAttention:
    starts, kv_lengths = layout.query_starts.tolist(), layout.kv_lengths.tolist()
    decoding = [s for s in range(len(kv_lengths)) if starts[s + 1] - starts[s] == 1]
    parts: list[_Decode | _Prefill] = [_decode(layout, group) for group in _group_by_length(decoding, kv_lengths)]
    for s, length in enumerate(kv_lengths):
        if starts[s + 1] - starts[s] > 1:
            tokens = torch.arange(length, device=layout.page_table.device)
            parts.append(_Prefill(slice(starts[s], starts[s + 1]), _slots(layout, [s], tokens[None])))

    def attend(q: torch.Tensor, key_pages: torch.Tensor, value_pages: torch.Tensor) -> torch.Tensor:
        def run(part: _Decode | _Prefill, queries: torch.Tensor) -> torch.Tensor:
            return part.attend(queries, *(_gather(pages, part.slots).to(q.dtype) for pages in (key_pages, value_pages)))

        if len(parts) == 1:
            return run(parts[0], q)
        out = q.new_empty(q.shape)
        for part in parts:
            out[part.rows] = run(part, q[part.rows])
        return out

    return attend


def images(lengths: list[int], device: torch.device) -> ImageAttention:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        outs = [
            _sdpa(_heads_first(qi), _heads_first(ki), _heads_first(vi))[0].transpose(0, 1)
            for qi, ki, vi in zip(q.split(lengths), k.split(lengths), v.split(lengths), strict=True)
        ]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    return attend


class _Decode(NamedTuple):
    """Sequences of about the same length, with one query each."""

    rows: torch.Tensor  # [B]
    slots: torch.Tensor  # [B, L]
    mask: torch.Tensor | None  # [B, 1, 1, L]

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        # Treat the query heads of one KV head as several queries of one head, so that its keys are read once.
        grouped = q.unflatten(1, (k.shape[1], -1))  # [B, kv_heads, group, size]
        return _sdpa(grouped, k, v, self.mask).flatten(1, 2)


class _Prefill(NamedTuple):
    """One sequence with several queries. An explicit causal mask would take queries x keys of memory."""

    rows: slice
    slots: torch.Tensor  # [1, L]

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        causal = _causal_on_cpu if q.device.type == "cpu" else causal_by_bias
        return causal(_heads_first(q), k, v)[0].transpose(0, 1)


def _causal_on_cpu(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """torch aligns a causal mask to the first key, so attend to the chunk and the past separately, and merge."""
    past = k.shape[2] - q.shape[2]
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, log_sum = fused(q, k[:, :, past:], v[:, :, past:], is_causal=True)
    if not past:
        return out
    past_out, past_log_sum = fused(q, k[:, :, :past], v[:, :, :past])
    return torch.lerp(out.float(), past_out.float(), torch.sigmoid(past_log_sum - log_sum)[..., None]).to(q.dtype)


def causal_by_bias(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """torch's memory-efficient GPU kernel applies this bias without materializing it, but does not support GQA."""
    from torch.nn.attention.bias import causal_lower_right  # slow to import

    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    return _sdpa(q, k, v, causal_lower_right(q.shape[2], k.shape[2]))


def _decode(layout: PagedLayout, sequences: list[int]) -> _Decode:
    lengths = layout.kv_lengths[sequences, None]  # [B, 1]
    tokens = torch.arange(int(lengths.max()), device=lengths.device)
    visible = tokens < lengths  # [B, L]
    # Padding reads the sequence's own first token: an unwritten slot may hold NaN, which no mask hides.
    slots = _slots(layout, sequences, tokens * visible)
    return _Decode(layout.query_starts[sequences].long(), slots, None if visible.all() else visible[:, None, None])


def _slots(layout: PagedLayout, sequences: list[int], tokens: torch.Tensor) -> torch.Tensor:
    size = layout.page_size
    return layout.page_table[sequences].gather(1, tokens // size) * size + tokens % size


def _group_by_length(sequences: list[int], lengths: list[int]) -> Iterator[list[int]]:
    """Group sequences so that padding to the longest at most doubles the work, except for short sequences."""
    by_bound = defaultdict(list)
    for s in sequences:
        by_bound[max(256, 1 << (lengths[s] - 1).bit_length())].append(s)
    for bound, members in by_bound.items():
        size = max(1, GATHER_TOKENS // bound)
        yield from (members[i : i + size] for i in range(0, len(members), size))


def _gather(pages: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    tokens = as_bytes(pages).flatten(0, 1).index_select(0, slots.view(-1)).view(pages.dtype)
    return tokens.unflatten(0, slots.shape).transpose(1, 2)  # [B, kv_heads, L, size]


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Avoids cuDNN, which would build a new plan for every length."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(kernels) if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, mask)


def _heads_first(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(0, 1)[None]  # [1, heads, T, size]

"""CPU arithmetic in place of the FlashAttention kernels, refusing what the real ones refuse.

The conditions are those of `mha_varlen_fwd` and `mha_fwd_kvcache` in flash-attn 2.8.3's csrc/flash_attn/flash_api.cpp,
of which torch's kernel is a copy. torch's own Python wrapper stays in the path, with its checks.
"""

import sys
import types
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.attention.varlen
import torch.nn.functional as F

DTYPES = {torch.float16, torch.bfloat16}


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def varlen(q, k, v, q_starts, k_starts, max_q, max_k, causal, table=None, used=None):
    batch, (_, heads, size), kv_heads = len(q_starts) - 1, q.shape, k.shape[-2]
    require(q.dtype in DTYPES, "only fp16 and bf16")
    require(q.dtype == k.dtype == v.dtype, "one dtype")
    require(q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "contiguous last dimension")
    require(batch > 0 and size <= 256 and size % 8 == 0, "batch and head size")
    require(heads % kv_heads == 0, "KV heads must divide heads")
    require(k.shape == v.shape and k.shape[-1] == size and k.dim() == (3 if table is None else 4), "key shape")
    for name, tensor, length in (("cu_q", q_starts, batch + 1), ("cu_k", k_starts, batch + 1), ("used", used, batch)):
        require(tensor is None or (tensor.dtype == torch.int32 and tensor.is_contiguous()), f"{name} must be int32")
        require(tensor is None or tensor.shape == (length,), f"{name} shape")
    if table is not None:
        require(table.dtype == torch.int32 and table.stride(-1) == 1 and len(table) == batch, "block_table")
        require(k.shape[1] % 256 == 0, "pages must be a multiple of 256")
    require(max_q > 1 or heads == kv_heads or len(q) == batch, "one query for each row")
    # The real kernels do not check the rest. They read out of bounds, or give a wrong answer.
    require(all(stride % 8 == 0 for x in (q, k, v) for stride in (*x.stride()[:-1], x.storage_offset())), "alignment")
    require(table is None or 0 <= table.min() <= table.max() < len(k), "page out of range")
    require(q_starts[0] == 0 and q_starts[-1] == len(q), "cu_q must cover the queries")

    outs = []
    for s, length in enumerate((k_starts.diff() if used is None else used).tolist()):
        queries = q[q_starts[s] : q_starts[s + 1]]
        require(len(queries) <= max_q and length <= max_k, "longer than the stated maximum")
        keys, values = ((x[k_starts[s] :] if table is None else x[table[s]].flatten(0, 1))[:length] for x in (k, v))
        require(len(keys) == length, "the table is too narrow")
        mask = torch.ones(len(queries), length, dtype=torch.bool).tril(length - len(queries)) if causal else None
        heads_first = (x.transpose(0, 1).float() for x in (queries, keys, values))
        outs.append(F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(outs).to(q.dtype)


def torch_kernel(
    q,
    k,
    v,
    cu_q,
    cu_k,
    max_q,
    max_k,
    causal=False,
    scale=None,
    window=None,
    gqa=False,
    used=None,
    table=None,
    splits=None,
):
    require(splits == 1, "split-KV has given wrong results")
    require(table is None or (used is not None and cu_k is not None), "block_table needs seqused_k and cu_seq_k")
    require(scale is None and window in ([-1, -1], [-1, 0]) and causal == (window == [-1, 0]), "not imitated")
    return varlen(q, k, v, cu_q, cu_k, max_q, max_k, causal, table, used), torch.empty(0), torch.empty(0)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, block_table=None
):
    require(type(max_seqlen_q) is type(max_seqlen_k) is int, "maximums are host integers")
    return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, block_table)


@torch.library.custom_op("stand_in::with_kvcache", mutates_args=[])  # one operator, as in a graph
def with_kvcache(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor
) -> torch.Tensor:
    require(q.dim() == 4, "queries are [batch, length, heads, size]")
    starts = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
    capacity = table.shape[1] * k.shape[1]
    return varlen(q.flatten(0, 1), k, v, starts, None, q.shape[1], capacity, False, table, lengths).view(q.shape)


def flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens, block_table):
    require(isinstance(cache_seqlens, torch.Tensor), "an integer would be baked into a graph")
    return with_kvcache(q, k_cache, v_cache, cache_seqlens, block_table)


@contextmanager
def flash_stand_ins(float32=False):
    """With `float32`, that one condition is lifted, so that answers can be compared closely."""
    package = types.ModuleType("flash_attn")
    package.flash_attn_varlen_func, package.flash_attn_with_kvcache = flash_attn_varlen_func, flash_attn_with_kvcache
    sys.modules["flash_attn"] = package
    try:
        with (
            patch(f"{__name__}.DTYPES", DTYPES | ({torch.float32} if float32 else set())),
            torch.library._scoped_library("torch_attn", "IMPL") as library,
        ):
            library.impl("_varlen_attn", torch_kernel, "CPU")
            yield
    finally:
        del sys.modules["flash_attn"]
        sys.modules.pop("engine.kernels.flash.package", None)

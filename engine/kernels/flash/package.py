"""The kernels of the flash-attn package. Importing this module fails where that is not installed."""

from functools import partial

import numpy as np
import torch
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

from engine.kernels.contract import ImageAttention, PagedAttention, PagedLayout
from engine.kernels.transfer import upload


def decode(layout: PagedLayout) -> PagedAttention:
    def attend(q: torch.Tensor, key_pages: torch.Tensor, value_pages: torch.Tensor) -> torch.Tensor:
        # This kernel splits a long context across the card, and reads the lengths on the device.
        return flash_attn_with_kvcache(
            q[:, None], key_pages, value_pages, cache_seqlens=layout.kv_lengths, block_table=layout.page_table
        )[:, 0]

    return attend


def prefill(layout: PagedLayout) -> PagedAttention:
    return partial(
        flash_attn_varlen_func,
        cu_seqlens_q=layout.query_starts,
        cu_seqlens_k=layout.kv_starts,
        max_seqlen_q=layout.max_query_length,
        max_seqlen_k=layout.max_kv_length,
        block_table=layout.page_table,
        causal=True,
    )


def images(lengths: list[int], device: torch.device) -> ImageAttention:
    starts = upload(np.cumsum([0, *lengths], dtype=np.int32), device)
    longest = max(lengths)
    return partial(
        flash_attn_varlen_func, cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=longest, max_seqlen_k=longest
    )

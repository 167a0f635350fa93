"""The FlashAttention kernels that ship inside torch. They need no compiler."""

from functools import partial

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from engine.kernels.contract import ImageAttention, PagedAttention, PagedLayout
from engine.kernels.transfer import upload


def paged(layout: PagedLayout) -> PagedAttention:
    return partial(  # type: ignore[return-value]
        varlen_attn,
        cu_seq_q=layout.query_starts,
        cu_seq_k=layout.kv_starts,
        max_q=layout.max_query_length,
        max_k=layout.max_kv_length,
        seqused_k=layout.kv_lengths,
        block_table=layout.page_table,
        window_size=(-1, 0),  # causal, aligned to the last key
        enable_gqa=True,
        num_splits=1,  # split-KV has given wrong results without an error (pytorch#194167)
    )


def images(lengths: list[int], device: torch.device) -> ImageAttention:
    starts = upload(np.cumsum([0, *lengths], dtype=np.int32), device)
    longest = max(lengths)
    return partial(  # type: ignore[return-value]
        varlen_attn, cu_seq_q=starts, cu_seq_k=starts, max_q=longest, max_k=longest, num_splits=1
    )

"""The online softmax of FlashAttention (arXiv:2307.08691), which the attention kernels share."""

import math
from typing import NamedTuple

import triton
import triton.language as tl


class Tiles(NamedTuple):
    """An attention kernel's launch settings."""

    rows: int  # of queries
    keys: int
    warps: int
    stages: int


def base_2_scale(head_size: int) -> float:
    """The softmax scale, adjusted for kernels that use exp2 instead of exp."""
    return math.log2(math.e) / math.sqrt(head_size)


@triton.jit
def start_softmax(ROWS: tl.constexpr):
    """Returns each row's running maximum and sum. The maximum starts finite, so a fully masked row gives no NaN."""
    return tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def advance_softmax(scores, scale, best, total):
    """Add a block of scores [rows, keys]. Returns its weights, the factor for earlier outputs, and the new state."""
    new_best = tl.maximum(best, tl.max(scores, 1) * scale)
    weights, rescale = tl.exp2(scores * scale - new_best[:, None]), tl.exp2(best - new_best)
    return weights, rescale[:, None], new_best, total * rescale + tl.sum(weights, 1)

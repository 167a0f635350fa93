"""The gated delta rule in plain torch: the last resort on any device, and the reference for the other back ends.

It reads the layout on the host, so it cannot be captured in a graph.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.contract import DeltaWeights, GatedDelta, StateLayout
from engine.types import CONTINUED, DISCARDED, FRESH

_BLOCK = 64  # tokens whose writes to the state are solved for at once


def gated_delta(layout: StateLayout) -> GatedDelta:
    def run(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, conv_states: Tensor, states: Tensor) -> Tensor:
        _, heads, key_size, value_size = states.shape
        _, history, channels = conv_states.shape
        b, a = ba.float().chunk(2, dim=1)
        beta, log_decay = b.sigmoid(), -weights.rate * F.softplus(a + weights.dt_bias)  # [T, heads]
        out = torch.empty((len(qkvz), heads, value_size), dtype=torch.float32, device=qkvz.device)

        bounds = pairwise(layout.query_starts.tolist())
        for (start, end), source, target in zip(bounds, layout.sources.tolist(), layout.targets.tolist(), strict=True):
            if source == FRESH:
                past, state = conv_states.new_zeros(history, channels), states.new_zeros(states.shape[1:])
            elif source != CONTINUED:
                past, state = conv_states[source], states[source]
            for first in range(start, end, _BLOCK):
                rows = slice(first, min(first + _BLOCK, end))
                inputs = torch.cat([past, qkvz[rows, :channels].float()])
                mixed = F.silu((inputs.unfold(0, history + 1, 1) * weights.conv.T).sum(dim=2))  # [n, channels]
                q, k, v = _heads(mixed, heads, key_size, value_size)
                read, state = _block(q, k, v, beta[rows].T, log_decay[rows].T, state)
                out[rows], past = read.transpose(0, 1), inputs[-history:]
            if target != DISCARDED:
                conv_states[target], states[target] = past, state

        normed = F.rms_norm(out, [value_size], weights.norm, weights.eps).flatten(1)
        return normed.mul_(F.silu(qkvz[:, channels:].float())).to(qkvz.dtype)

    return run


def _heads(mixed: Tensor, heads: int, key_size: int, value_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split the convolution's output into queries, keys and values, each [value heads, n, size]."""
    qk = mixed[:, : -heads * value_size].unflatten(1, (2, -1, key_size))
    qk = qk * (qk.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).permute(1, 2, 0, 3)
    return q * key_size**-0.5, k, mixed[:, -heads * value_size :].unflatten(1, (heads, -1)).transpose(0, 1)


def _block(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Advance the state by n tokens. Returns what the queries read, [heads, n, value size], and the new state.

    A token's write depends on the writes before it, so all n come from one triangular system (arXiv:2412.06464).
    """
    total = log_decay.cumsum(dim=1)  # [heads, n]
    # How much of token j's write is left at token i. Masking comes first, since the other differences would overflow.
    between = (total[:, :, None] - total[:, None]).tril().exp().tril()
    kept, beta = total.exp()[:, :, None], beta[:, :, None]
    system, errors = beta * between * (k @ k.mT), beta * (v - kept * (k @ state))
    writes = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    read = kept * (q @ state) + (between * (q @ k.mT)) @ writes
    return read, kept[:, -1:] * state + (k * between[:, -1, :, None]).mT @ writes

"""Sampling in plain torch, with noise that depends only on a seed and a position."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.contract import NOT_FINITE, SamplingRows
from engine.kernels.transfer import upload

BLOCK = 512  # tokens. Changing this or `gumbel` would change every seeded answer, so neither may change.


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    logits = logits.float()
    highest, tokens = _row_maxima(logits)
    if len(random := rows["temperature"].nonzero()[0]):
        index = upload(random, logits.device)
        scaled = logits.index_select(0, index).sub_(highest[index, None])
        tokens.index_copy_(0, index, _gumbel_max(scaled, rows[random]))
    return tokens.masked_fill_(highest * 0 != 0, NOT_FINITE)


def _row_maxima(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's maximum and its index. On any device, a NaN counts as the maximum."""
    if logits.device.type != "cpu":
        return logits.max(dim=1)
    rows = logits.numpy()
    indices = rows.argmax(axis=1)  # NumPy uses vector instructions for this, and torch does not
    return torch.from_numpy(rows[np.arange(len(rows)), indices]), torch.from_numpy(indices)


def _gumbel_max(logits: Tensor, rows: SamplingRows) -> Tensor:
    """Gumbel-max sampling in two rounds: first a block of tokens, and then a token in that block.

    The distribution is exact, and it takes 800 random numbers instead of 152,000. Inverting the CDF would take only
    one, but rounding in any logit would then move every later token's interval, and equal seeds would give different
    text.
    """
    device = logits.device
    logits /= upload(rows["temperature"], device)[:, None]
    if rows["min_p"].any():  # the highest logit is 0, so a logit is the logarithm of that token's share
        logits.masked_fill_(logits < upload(rows["min_p"], device).log().float()[:, None], -torch.inf)
    if rows["top_k"].any() or (rows["top_p"] < 1).any():
        logits.masked_fill_(logits < _lowest_kept(logits, rows), -torch.inf)
    blocks = F.pad(logits, (0, -logits.shape[1] % BLOCK), value=-torch.inf).unflatten(1, (-1, BLOCK))
    noise = gumbel(upload(rows["seed"], device), upload(rows["position"], device), BLOCK + blocks.shape[1])
    block = (blocks.logsumexp(dim=2) + noise[:, BLOCK:]).argmax(dim=1)
    inside = blocks[torch.arange(len(block), device=device), block]
    return block * BLOCK + (inside + noise[:, :BLOCK]).argmax(dim=1)


def _lowest_kept(logits: Tensor, rows: SamplingRows) -> Tensor:
    """[rows, 1]: the smallest logit that survives top-k and then top-p. Ties with it survive too."""
    vocab = logits.shape[1]
    top_k = np.where(rows["top_k"], np.minimum(rows["top_k"], vocab), vocab)
    ranked = logits.topk(int(top_k.max())).values if top_k.max() < vocab else _sorted_descending(logits)
    last_of_top_k = upload(top_k - 1, logits.device)[:, None]
    past_top_k = torch.arange(ranked.shape[1], device=logits.device) > last_of_top_k
    mass = ranked.masked_fill(past_top_k, -torch.inf).softmax(dim=1).cumsum_(dim=1)
    # A sum can round to 1 before its last term, and a top_p of 1 must still keep everything.
    top_p = upload(np.where(rows["top_p"] < 1, rows["top_p"], np.inf)[:, None], logits.device)
    return ranked.gather(1, torch.searchsorted(mass, top_p).minimum(last_of_top_k))


def _sorted_descending(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":  # NumPy sorts with vector instructions, and does not carry indices along
        return torch.from_numpy(np.sort(logits.numpy(), axis=1)).flip(1)
    return logits.sort(dim=1, descending=True).values


def gumbel(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    """[rows, width] of standard Gumbel noise, the same on every device. torch's int64 stands in for uint64."""
    key = _mix(_mix(seeds) ^ positions)
    bits = _mix(key[:, None] + torch.arange(width, device=key.device) * _signed(0x9E3779B97F4A7C15))
    uniform = (_shifted(bits, 12).double() + 0.5) * 2.0**-52  # strictly between 0 and 1
    return uniform.log_().neg_().log_().neg_().float()


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's output function: a bijection on 64 bits in which each input bit flips about half the output."""
    x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _signed(constant: int) -> int:
    return constant - 2**64

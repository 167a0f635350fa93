"""Drawing tokens from batches of logits, with noise that depends only on a seed and a position."""

import numpy as np
import torch
import torch.nn.functional as F

from engine.runtime.transfer import upload
from engine.types import Sampling

_BLOCK = 512


def draw(logits: torch.Tensor, rules: list[Sampling], positions: list[int]) -> torch.Tensor:
    """One token id for each row of float32 logits [rows, vocab]. Every temperature must be above 0."""
    temperature = upload(np.array([rule.temperature for rule in rules], np.float32), logits.device)[:, None]
    scaled = (logits - logits.amax(dim=1, keepdim=True)).div_(temperature)
    if any(rule.top_k or rule.top_p < 1 for rule in rules):
        scaled.masked_fill_(scaled < _lowest_kept(scaled, rules), -torch.inf)

    # Gumbel-max in two rounds: a block of tokens, then a token in it. The distribution is exact, and it takes
    # 800 random numbers in place of 152,000. Inverting the CDF would take one, but then rounding in any logit
    # would move every later token's interval, and equal seeds would give different text.
    blocks = F.pad(scaled, (0, -scaled.shape[1] % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    noise = upload(_gumbel([rule.seed for rule in rules], positions, _BLOCK + blocks.shape[1]), logits.device)
    block = (blocks.logsumexp(dim=2) + noise[:, _BLOCK:]).argmax(dim=1)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return block * _BLOCK + (inside + noise[:, :_BLOCK]).argmax(dim=1)


def _lowest_kept(logits: torch.Tensor, rules: list[Sampling]) -> torch.Tensor:
    """[rows, 1]: the smallest logit that survives top-k and then top-p. Ties with it survive too."""
    vocab = logits.shape[1]
    top_k = [min(rule.top_k or vocab, vocab) for rule in rules]
    ranked = logits.topk(max(top_k)).values if max(top_k) < vocab else _sorted_descending(logits)
    last_of_top_k = upload(top_k, logits.device)[:, None] - 1
    past_top_k = torch.arange(ranked.shape[1], device=logits.device) > last_of_top_k
    mass = ranked.masked_fill(past_top_k, -torch.inf).softmax(dim=1).cumsum_(dim=1)
    # A sum can round to 1 before its last term, and a top_p of 1 must still keep everything.
    top_p = upload(np.array([[rule.top_p if rule.top_p < 1 else np.inf] for rule in rules], np.float32), logits.device)
    return ranked.gather(1, torch.searchsorted(mass, top_p).minimum(last_of_top_k))


def _sorted_descending(logits: torch.Tensor) -> torch.Tensor:
    if logits.device.type == "cpu":  # NumPy sorts with vector instructions, and does not carry indices along
        return torch.from_numpy(np.sort(logits.numpy(), axis=1)).flip(1)
    return logits.sort(dim=1, descending=True).values


def _gumbel(seeds: list[int], positions: list[int], width: int) -> np.ndarray:
    """[rows, width] of standard Gumbel noise, the same on every device."""
    seed = np.array([seed % 2**64 for seed in seeds], dtype=np.uint64)
    key = _mix(_mix(seed) ^ np.array(positions, dtype=np.uint64))
    bits = _mix(key[:, None] + np.arange(width, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # strictly between 0 and 1
    return -np.log(-np.log(uniform)).astype(np.float32)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: a bijection on 64 bits in which each input bit flips about half the output."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))

"""Rotary embeddings over several position axes."""

import math
from collections.abc import Sequence

import torch

from engine.checkpoint.spec import RopeScaling
from engine.kernels.contract import Rotation


class Rope:
    """Each pair of channels turns at its own frequency, and follows one of the position's `axes`."""

    def __init__(self, frequencies: torch.Tensor, axes: Sequence[int], device: torch.device, gain: float = 1) -> None:
        self._frequencies, self._axes, self._gain = frequencies.to(device), torch.tensor(axes).to(device), gain

    def __call__(self, positions: torch.Tensor) -> Rotation:
        # Computed from the positions, not looked up in a table, so no position is out of range.
        angles = (positions.index_select(1, self._axes).float() * self._frequencies)[:, None]  # [T, 1, pairs]
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def frequencies(pairs: int, theta: float, scaling: RopeScaling | None = None) -> torch.Tensor:
    plain = 1.0 / theta ** (torch.arange(pairs, dtype=torch.float32) / pairs)
    if not scaling:
        return plain
    if scaling.kind == "linear":
        return plain / scaling.factor

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(scaling.original_length / (2 * math.pi * times), theta)

    # YaRN (arXiv:2309.00071) keeps frequencies that turn often within the original length, and scales the slowest.
    first, last = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = ((torch.arange(pairs) - first) / ((last - first) or 0.001)).clamp(0, 1)
    return torch.lerp(plain, plain / scaling.factor, share)


def gain(scaling: RopeScaling | None) -> float:
    """The factor by which YaRN multiplies queries and keys, to keep attention as sharp over a longer context."""
    if not scaling or scaling.kind != "yarn":
        return 1
    return scaling.attention_factor or 1 + 0.1 * math.log(max(1, scaling.factor))

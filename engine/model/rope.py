"""Rotary embeddings over several position axes."""

import torch

from engine.kernels.contract import Rotation


class Rope:
    """Each pair of channels turns at its own frequency, and follows one axis of the position."""

    def __init__(self, frequencies: torch.Tensor, pairs_per_axis: tuple[int, ...], device: torch.device) -> None:
        self._frequencies = frequencies.to(device)
        self._axes = torch.tensor([axis for axis, pairs in enumerate(pairs_per_axis) for _ in range(pairs)]).to(device)

    def __call__(self, positions: torch.Tensor) -> Rotation:
        # Computed from the positions, not looked up in a table, so no position is out of range.
        angles = (positions.index_select(1, self._axes).float() * self._frequencies)[:, None]  # [T, 1, pairs]
        cos, sin = angles.cos(), angles.sin()
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def frequencies(pairs: int, theta: float) -> torch.Tensor:
    return 1.0 / theta ** (torch.arange(pairs, dtype=torch.float32) / pairs)

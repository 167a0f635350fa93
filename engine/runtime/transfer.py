"""Every copy between host and device that a decode step makes. Only `download` waits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    return _staged(values, device).to(device, non_blocking=True)


def upload_into(buffer: torch.Tensor, values: ArrayLike) -> None:
    buffer.copy_(_staged(values, buffer.device), non_blocking=True)


def download(tensor: torch.Tensor) -> list[Any]:
    return tensor.tolist()


def _staged(values: ArrayLike, device: torch.device) -> torch.Tensor:
    # torch keeps a pool of pinned buffers, and reuses one only after its copy has finished. One fixed buffer would
    # not do: a rank that reads nothing back could refill it first.
    host = torch.from_numpy(np.asarray(values))
    return host.pin_memory() if device.type == "cuda" else host

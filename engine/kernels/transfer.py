"""All of a step's copies between host and device. They are asynchronous: only reading a download waits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """On a CPU the result may share the memory of `values`."""
    return _staged(values, device).to(device, non_blocking=True)


def upload_into(buffer: torch.Tensor, values: ArrayLike) -> None:
    buffer.copy_(_staged(values, buffer.device), non_blocking=True)


class Download:
    """A copy to the host, queued behind the work that makes its values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host, self._arrived = tensor, None
        if tensor.is_cuda:
            self._host, self._arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            self._arrived.record()

    def read(self) -> list[Any]:
        """Wait for the copy, but not for work that was queued after it. Any thread may call it."""
        return self.wait().tolist()

    def wait(self) -> torch.Tensor:
        if self._arrived:
            self._arrived.synchronize()
        return self._host


def _staged(values: ArrayLike, device: torch.device) -> torch.Tensor:
    array = np.asarray(values)
    if device.type != "cuda":
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    # torch keeps a pool of pinned buffers, and reuses one only after its copy has finished. One fixed buffer would
    # not do, since the host runs a step ahead.
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned

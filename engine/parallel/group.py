"""Collectives between the ranks of one model copy."""

from __future__ import annotations

import socket
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F


class Group:
    """Every rank must make the same calls in the same order. With one rank they cost nothing."""

    def __init__(self, rank: int = 0, size: int = 1, backend: Any = None, capturable: bool = True) -> None:
        self.rank, self.size, self._backend = rank, size, backend
        self.capturable = capturable  # whether its calls can be part of a CUDA graph
        self.reductions = 0  # each block of the model makes one, so this shows that a long step is moving

    @classmethod
    def connect(
        cls, store: dist.Store, rank: int, size: int, device: torch.device, host: str, own_gpu: bool = True
    ) -> Group:
        """Meet the other ranks: over NCCL if each has a GPU of its own, else over gloo, listening on `host` alone."""
        if size == 1:
            return cls()
        if device.type == "cuda" and own_gpu:
            dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
            return cls(rank, size, dist.group.WORLD)
        # Not the process-wide group, so that ranks can also be threads of one process.
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = dist.default_pg_timeout
        return cls(rank, size, dist.ProcessGroupGloo(store, rank, size, options), capturable=False)

    def all_reduce(self, partial: torch.Tensor) -> torch.Tensor:
        """Sum over ranks, in place."""
        self.reductions += 1
        if self.size > 1:
            self._backend.allreduce([partial]).wait()
        return partial

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's values on every rank, in place. The tensor must be contiguous."""
        if self.size > 1:
            self._backend.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor

    def gather_columns(self, part: torch.Tensor, widths: list[int]) -> torch.Tensor | None:
        """On rank 0, each rank's [rows, widths[rank]] side by side. None on the others."""
        if self.size == 1:
            return part
        padded = F.pad(part, (0, max(widths) - part.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths] if self.rank == 0 else []
        self._backend.gather([parts] if parts else [], [padded], dist.GatherOptions()).wait()
        return torch.cat([p[:, :width] for p, width in zip(parts, widths, strict=True)], dim=1) if parts else None

    def minimum(self, value: int, device: torch.device) -> int:
        values = torch.zeros(self.size, dtype=torch.int64, device=device)
        values[self.rank] = value
        return int(self.all_reduce(values).min())


def host_store(host: str) -> dist.TCPStore:
    """The meeting point for ranks in different processes, on a free port of `host`."""
    # Given only an address, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

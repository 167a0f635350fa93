"""Collectives between the ranks of one model copy."""

from __future__ import annotations

import socket
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F

from engine.parallel.progress import BlockCounter
from engine.parallel.shared_memory import SharedMemory
from engine.parallel.symmetric import OneShotAllReduce, are_peers, checked_all_reduce


class Collectives(Protocol):
    """Collective operations on contiguous tensors that have the same shape on every rank."""

    def all_reduce(self, tensor: torch.Tensor) -> None: ...

    def broadcast(self, tensor: torch.Tensor) -> None: ...

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor on rank 0, and nothing on the others."""


class Distributed:
    """`Collectives` over one of torch's process groups: NCCL or gloo."""

    def __init__(self, process_group: Any, rank: int, size: int, small_sums: OneShotAllReduce | None = None) -> None:
        self._group, self._gathered, self._small_sums = process_group, size if rank == 0 else 0, small_sums

    @classmethod
    def gloo(cls, store: dist.Store, rank: int, size: int, host: str) -> Distributed:
        # Not the process-wide group, so that ranks can also be threads of one process.
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = dist.default_pg_timeout
        return cls(dist.ProcessGroupGloo(store, rank, size, options), rank, size)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if self._small_sums and self._small_sums.takes(tensor):
            self._small_sums(tensor)
        else:
            self._group.allreduce([tensor]).wait()

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._gathered)]
        self._group.gather([parts] if parts else [], [tensor], dist.GatherOptions()).wait()
        return parts


class Group:
    """The tensor-parallel group. All ranks must make the same calls in the same order. With one, they are free."""

    def __init__(
        self, rank: int = 0, size: int = 1, collectives: Collectives | None = None, capturable: bool = True
    ) -> None:
        self.rank, self.size, self.collectives = rank, size, collectives if size > 1 else None
        self.capturable = capturable  # whether its calls can be part of a CUDA graph
        self.fell_back = False
        self.progress = BlockCounter()  # counted here because every block of the model ends in an all-reduce

    @classmethod
    def connect(
        cls, store: dist.Store, rank: int, size: int, device: torch.device, host: str, own_gpu: bool = True
    ) -> Group:
        """Connect to the other ranks.

        They use NCCL if each has its own GPU, and shared memory if they are CPU ranks that can map the same memory.
        Otherwise they use gloo, which listens only on `host`.
        """
        if size == 1:
            return cls()
        if device.type == "cuda" and own_gpu:
            dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
            world = dist.group.WORLD
            small_sums = checked_all_reduce(world, device) if (peers := are_peers(world, device)) else None
            group = cls(rank, size, Distributed(world, rank, size, small_sums))
            group.fell_back = peers and not small_sums
            return group
        shared = SharedMemory.connect(store, rank, size) if device.type == "cpu" else None
        return cls(rank, size, shared or Distributed.gloo(store, rank, size, host), capturable=False)

    def alone(self) -> Group:
        """A group of just this rank, whose work counts towards this one's progress."""
        group = Group()
        group.progress = self.progress
        return group

    def all_reduce(self, partial: torch.Tensor) -> torch.Tensor:
        """Sum over ranks, in place. The tensor must be contiguous."""
        if self.collectives:
            self.collectives.all_reduce(partial)
        self.progress.mark(partial)
        return partial

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy rank 0's values to every rank, in place. The tensor must be contiguous."""
        if self.collectives:
            self.collectives.broadcast(tensor)
        return tensor

    def gather_columns(self, part: torch.Tensor, widths: list[int]) -> torch.Tensor | None:
        """Concatenate each rank's [rows, widths[rank]] on rank 0. The other ranks get None."""
        if not self.collectives:
            return part
        missing = max(widths) - part.shape[1]
        parts = self.collectives.gather((F.pad(part, (0, missing)) if missing else part).contiguous())
        return torch.cat([p[:, :width] for p, width in zip(parts, widths, strict=True)], dim=1) if parts else None

    def minimum(self, value: int, device: torch.device) -> int:
        values = torch.zeros(self.size, dtype=torch.int64, device=device)
        values[self.rank] = value
        return int(self.all_reduce(values).min())


def host_store(host: str) -> dist.TCPStore:
    """Start the rendezvous store for ranks in different processes, on a free port of `host`."""
    # Given only an address, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

"""Small sums between GPUs that can read each other's memory, in one kernel of torch's symmetric memory.

NCCL's own latency is most of the time of such a sum, and a decode step makes two for each layer.
"""

import logging
import socket
from typing import Any

import torch
import torch.distributed as dist

logger = logging.getLogger(__name__)

_MOST_BYTES = 2**18  # each rank reads all the others' tensors whole, so NCCL is faster for larger ones
_ALIGNMENT = 16
_DTYPES = (torch.bfloat16, torch.float32)  # those that the kernel has


class OneShotAllReduce:
    def __init__(self, process_group: Any, device: torch.device) -> None:
        from torch.distributed import _symmetric_memory

        self._name = process_group.group_name
        self._buffer = _symmetric_memory.empty(_MOST_BYTES, dtype=torch.uint8, device=device)
        _symmetric_memory.rendezvous(self._buffer, process_group)

    def takes(self, tensor: torch.Tensor) -> bool:
        """It must come out the same on every rank, so it does not look at the address."""
        return tensor.dtype in _DTYPES and 0 < tensor.nbytes <= _MOST_BYTES and tensor.nbytes % _ALIGNMENT == 0

    def __call__(self, tensor: torch.Tensor) -> None:
        shared = self._buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, tensor, "sum", self._name, tensor)


def are_peers(process_group: Any, device: torch.device) -> bool:
    """Whether all ranks are on one host, number its GPUs alike, and can reach each other's. It is a collective."""
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    places: list[Any] = [None] * process_group.size()
    dist.all_gather_object(places, ((socket.gethostname(), visible), device.index), process_group)
    hosts, indices = zip(*places, strict=True)
    if any(host != hosts[0] for host in hosts) or len(set(indices)) < len(indices):
        return False
    return all(torch.cuda.can_device_access_peer(a, b) for a in indices for b in indices if a != b)


def checked_all_reduce(process_group: Any, device: torch.device) -> OneShotAllReduce | None:
    """None on every rank, unless on every rank it gives the group's own sum, with the same bits. It is a collective."""

    def everyone(passed: bool) -> bool:
        failures = torch.tensor([not passed], dtype=torch.int32, device=device)
        dist.all_reduce(failures, group=process_group)
        return not failures.item()

    try:
        reduce, problem = OneShotAllReduce(process_group, device), ""
    except (RuntimeError, ImportError, AttributeError) as error:
        reduce, problem = None, " ".join(str(error).split())[:300]
    if everyone(reduce is not None) and reduce:
        expected = torch.randn(4, 1024, generator=torch.Generator().manual_seed(process_group.rank())).to(device)
        reduce(actual := expected.clone())
        dist.all_reduce(expected, group=process_group)
        dist.broadcast(first := actual.clone(), group=process_group, group_src=0)
        if everyone(torch.allclose(actual, expected, atol=1e-4) and torch.equal(actual, first)):
            return reduce
        problem = "its sums are wrong"
    logger.warning(
        "FALLBACK: The symmetric-memory all-reduce failed: %s. Using NCCL's, which is slower.",
        problem or "it failed on another shard",
    )
    return None

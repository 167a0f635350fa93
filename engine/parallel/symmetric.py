"""A one-shot all-reduce for small tensors between GPUs on NVLink, using torch's symmetric memory.

NCCL's own latency is most of the time of such an all-reduce, and a decode step makes two for each layer.
"""

import ctypes
import logging
import os
import socket
from contextlib import suppress
from itertools import permutations
from typing import Any

import torch
import torch.distributed as dist

logger = logging.getLogger(__name__)

_MOST_BYTES = 2**18  # each rank reads all the others' tensors whole, so NCCL is faster for larger ones
_ALIGNMENT = 16
_DTYPES = (torch.bfloat16, torch.float32)  # those that the kernel has
_NATIVE_ATOMIC_SUPPORTED = 3  # a CUdevice_P2PAttribute, from cuda.h


class OneShotAllReduce:
    def __init__(self, process_group: Any, device: torch.device) -> None:
        from torch.distributed import _symmetric_memory

        self._name = process_group.group_name
        self._buffer = _symmetric_memory.empty(_MOST_BYTES, dtype=torch.uint8, device=device)
        _symmetric_memory.rendezvous(self._buffer, process_group)

    def takes(self, tensor: torch.Tensor) -> bool:
        """Every rank must give the same answer, so this does not depend on the tensor's address."""
        return tensor.dtype in _DTYPES and 0 < tensor.nbytes <= _MOST_BYTES and tensor.nbytes % _ALIGNMENT == 0

    def __call__(self, tensor: torch.Tensor) -> None:
        shared = self._buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, tensor, "sum", self._name, tensor)


def are_peers(process_group: Any, device: torch.device) -> bool:
    """Whether all ranks are on one host, number its GPUs alike, and can signal each other. It is a collective."""
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    wanted = os.environ.get("QWEN2VL_SYMMETRIC_MEMORY") != "0"
    places: list[Any] = [None] * process_group.size()
    dist.all_gather_object(places, ((socket.gethostname(), visible), device.index, wanted), process_group)
    hosts, indices, wishes = zip(*places, strict=True)
    if not all(wishes) or any(host != hosts[0] for host in hosts) or len(set(indices)) < len(indices):
        return False
    return all(_has_peer_atomics(a, b) for a, b in permutations(indices, 2))


def _has_peer_atomics(source: int, target: int) -> bool:
    """The kernel synchronizes ranks with atomics on each other's memory, and could hang without them.

    NVLink supports them. Cards on PCIe often do not, even if they can read each other's memory. torch does not report
    this, so we ask the driver.
    """
    driver, supported, first, second = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuDeviceGet(ctypes.byref(first), source)
        or driver.cuDeviceGet(ctypes.byref(second), target)
        or driver.cuDeviceGetP2PAttribute(ctypes.byref(supported), _NATIVE_ATOMIC_SUPPORTED, first, second)
    )
    return not failed and bool(supported.value)


def checked_all_reduce(process_group: Any, device: torch.device) -> OneShotAllReduce | None:
    """A collective that returns None on every rank, unless the kernel matches NCCL's result on every rank."""

    def everyone(passed: bool) -> bool:
        failures = torch.tensor([not passed], dtype=torch.int32, device=device)
        dist.all_reduce(failures, group=process_group)
        return not failures.item()

    def is_right(reduce: OneShotAllReduce, dtype: torch.dtype) -> bool:
        random = torch.Generator().manual_seed(process_group.rank())
        expected = torch.randint(-8, 8, (4, 1024), generator=random).to(device, dtype)  # so sums are exact
        actual = expected.clone()
        with suppress(RuntimeError, AttributeError):  # which leaves `actual` wrong
            reduce(actual)
        dist.all_reduce(expected, group=process_group)
        return torch.equal(actual, expected)

    try:
        reduce, problem = OneShotAllReduce(process_group, device), ""
    except (RuntimeError, ImportError, AttributeError) as error:
        reduce, problem = None, " ".join(str(error).split())[:300]
    if everyone(reduce is not None) and reduce:
        if all(everyone(is_right(reduce, dtype)) for dtype in _DTYPES):
            return reduce
        problem = "it does not give NCCL's sums"
    logger.warning(
        "FALLBACK: The symmetric-memory all-reduce failed: %s. Using NCCL's, which is slower.",
        problem or "it failed on another shard",
    )
    return None

"""Collectives between CPU ranks that can map the same memory.

In a round, each rank writes to its own slot, waits for the others, and reads what it needs. Rounds alternate between
two sets of slots, so a rank that is ahead cannot overwrite what another is still reading. The wait is on POSIX
semaphores, which order memory on every processor and let a rank sleep.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache

import torch
import torch.distributed as dist

SLOT_BYTES = 2**20  # a larger tensor takes several rounds, each of which stays in the processor's cache
_SEMAPHORE_BYTES = 128  # more than a sem_t, and a cache line to itself
_SPIN_SECONDS = 200e-6  # waking from a sleep takes tens of microseconds


class SharedMemory:
    """Implements `Collectives`. Every rank adds in the same order, so all get bit-identical results."""

    def __init__(self, memory: mmap.mmap, rank: int, size: int, spins: bool) -> None:
        self._rank, self._size, self._spin_seconds = rank, size, _SPIN_SECONDS if spins else 0.0
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        semaphores = _semaphores(memory, size)
        self._semaphores = semaphores[:size], semaphores[size:]
        self._typed: dict[torch.dtype, list[tuple[torch.Tensor, ...]]] = {}
        self._turn = 0

    @classmethod
    def connect(cls, store: dist.Store, rank: int, size: int) -> SharedMemory | None:
        """Returns None on every rank, unless every rank can map the memory that rank 0 created."""
        memory = None
        with ExitStack() as until_all_have_tried:
            if rank == 0:
                offer = ""
                with suppress(OSError):
                    offer = _create(size, until_all_have_tried)
                store.set("memory", offer)
            with suppress(OSError):
                memory = _attach(store.get("memory").decode())
            store.set(f"memory/{rank}", str(os.getpid()) if memory else "")
            pids = [store.get(f"memory/{other}") for other in range(size)]
        if not (memory and all(pids)):
            return None
        # Spin only if each rank has its own process and core. Otherwise it could starve the rank that it waits for.
        return cls(memory, rank, size, spins=len(set(pids)) == size <= len(os.sched_getaffinity(0)))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        for piece, slots in self._rounds(tensor, writes=True):
            torch.add(slots[0], slots[1], out=piece)
            for slot in slots[2:]:
                piece += slot

    def broadcast(self, tensor: torch.Tensor) -> None:
        for piece, slots in self._rounds(tensor, writes=self._rank == 0):
            if self._rank:
                piece.copy_(slots[0])

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        others = [torch.empty_like(tensor) for _ in range(1, self._size)] if self._rank == 0 else []
        done = 0
        for piece, slots in self._rounds(tensor, writes=self._rank > 0):
            for other, slot in zip(others, slots[1:], strict=False):
                other.view(-1)[done : done + len(piece)] = slot
            done += len(piece)
        return [tensor, *others] if others else []

    def _rounds(self, tensor: torch.Tensor, writes: bool) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
        """Yield each piece of the tensor, together with every rank's slot once all ranks have written theirs."""
        flat, most = tensor.view(-1), SLOT_BYTES // tensor.itemsize
        for piece in (flat,) if flat.numel() <= most else flat.split(most):
            self._turn, count = 1 - self._turn, piece.numel()
            slots = [slot[:count] for slot in self._slots(tensor.dtype)[self._turn]]
            if writes:
                slots[self._rank].copy_(piece)
            self._meet()
            yield piece, slots

    def _slots(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
        if dtype not in self._typed:
            with torch.inference_mode(False):  # or they could not be written outside that mode
                slots = self._bytes[: 2 * self._size * SLOT_BYTES].view(dtype).view(2, self._size, -1)
                self._typed[dtype] = [turn.unbind() for turn in slots]
        return self._typed[dtype]

    def _meet(self) -> None:
        libc, semaphores = _libc(), self._semaphores[self._turn]
        own = semaphores[self._rank]
        for semaphore in semaphores:
            if semaphore is not own:
                libc.sem_post(semaphore)
        spin_until = time.perf_counter() + self._spin_seconds
        for _ in range(self._size - 1):
            while libc.sem_trywait(own):
                if time.perf_counter() >= spin_until:
                    _sleep_on(own)
                    break
                os.sched_yield()


def _create(size: int, open_files: ExitStack) -> str:
    """Create the memory and return its name and path. It is a memfd, so it is freed with its last mapping."""
    if sys.platform != "linux":
        raise OSError("This needs memfd and /proc.")
    name, length = f"qwen2vl-{secrets.token_hex(16)}", 2 * size * (SLOT_BYTES + _SEMAPHORE_BYTES)
    file = os.memfd_create(name)
    open_files.callback(os.close, file)
    os.posix_fallocate(file, 0, length)  # so that a lack of memory is an error now, and not a SIGBUS later
    memory = mmap.mmap(file, length)
    if any(_libc().sem_init(semaphore, 1, 0) for semaphore in _semaphores(memory, size)):
        raise OSError("Semaphores cannot be shared between processes.")
    return f"{name} /proc/{os.getpid()}/fd/{file}"


def _attach(offer: str) -> mmap.mmap:
    name, _, path = offer.partition(" ")
    if not os.readlink(path).startswith(f"/memfd:{name}"):  # on another host or pod, the path is some other file
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _semaphores(memory: mmap.mmap, size: int) -> list[ctypes.c_void_p]:
    """Returns a semaphore for each rank and each set of slots. They are stored after the slots."""
    first = ctypes.addressof(ctypes.c_char.from_buffer(memory, 2 * size * SLOT_BYTES))
    return [ctypes.c_void_p(first + index * _SEMAPHORE_BYTES) for index in range(2 * size)]


def _sleep_on(semaphore: ctypes.c_void_p) -> None:
    deadline = int(time.time() + dist.default_pg_timeout.total_seconds())
    while _libc().sem_timedwait(semaphore, (ctypes.c_long * 2)(deadline, 0)):  # a signal also ends the wait
        if time.time() >= deadline:
            raise TimeoutError("A rank never joined a collective.")


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)

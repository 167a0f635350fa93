"""Driving all ranks from one caller, without Ray."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from signal import SIGKILL
from typing import TypeVar

import torch
import torch.distributed as dist

from engine.config import EngineConfig
from engine.errors import SetupError
from engine.parallel.group import Group, host_store
from engine.runtime.runner import Runner
from engine.types import InUse, Limits, StepPlan, StepResult

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"


class ThreadRanks:
    """For one rank, or for several on a CPU."""

    def __init__(self, config: EngineConfig) -> None:
        size, store, device = config.num_shard, dist.HashStore(), _device(config, rank=0)
        self._threads = ThreadPoolExecutor(size, "shard")
        groups = _results(self._threads.submit(Group.connect, store, r, size, device, _LOOPBACK) for r in range(size))
        self.runners = [Runner(config, group, device, sharers=size) for group in groups]
        self.limits = self._on_each(Runner.start)
        self.in_use = self.runners[0].in_use()

    def step(self, plan: StepPlan) -> StepResult:
        return self._on_each(lambda runner: runner.step(plan))

    def close(self) -> None:
        self._threads.shutdown()
        self.runners.clear()
        gc.collect()  # a runner and its graphs refer to each other
        torch.cuda.empty_cache()

    def _on_each(self, work: Callable[[Runner], T]) -> T:
        if len(self.runners) == 1:
            return work(self.runners[0])
        return _results(self._threads.submit(work, runner) for runner in self.runners)[0]


class ProcessRanks:
    """A process for each rank. If ranks outnumber GPUs they share them, over gloo, which NCCL does not allow."""

    def __init__(self, config: EngineConfig) -> None:
        self._store = host_store(_LOOPBACK)
        spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._workers = [ProcessPoolExecutor(1, spawn) for _ in range(config.num_shard)]
        self._pids = _results(worker.submit(os.getpid) for worker in self._workers)
        try:
            _results(worker.submit(_load, config, r, self._store.port) for r, worker in enumerate(self._workers))
            self.limits, self.in_use = _results(worker.submit(_start) for worker in self._workers)[0]
        except BaseException:
            self.close()
            raise

    def step(self, plan: StepPlan) -> StepResult:
        try:
            return _results(worker.submit(_step, plan) for worker in self._workers)[0]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._pids:  # killed, since one may be waiting in a collective for another that has failed
            with suppress(ProcessLookupError):
                os.kill(self._pids.pop(), SIGKILL)
        for worker in self._workers:
            worker.shutdown()


def _results(submitted: Iterable[Future[T]]) -> list[T]:
    futures = list(submitted)
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()  # raise now: the other ranks may be waiting for the one that failed
    return [future.result() for future in futures]


def _device(config: EngineConfig, rank: int) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SetupError("The device is cuda, but torch finds no GPU.")
    if config.num_shard > 1:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


# The rest runs in the worker processes.

_runner: Runner


def _load(config: EngineConfig, rank: int, port: int) -> None:
    global _runner
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device, size = _device(config, rank), config.num_shard
    sharers = -(-size // max(1, torch.cuda.device_count() if device.type == "cuda" else 1))
    group = Group.connect(dist.TCPStore(_LOOPBACK, port), rank, size, device, _LOOPBACK, own_gpu=sharers == 1)
    _runner = Runner(config, group, device, sharers)


def _start() -> tuple[Limits, InUse]:
    return _runner.start(), _runner.in_use()


def _step(plan: StepPlan) -> StepResult:
    return _runner.step(plan)

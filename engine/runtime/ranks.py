"""Executors that drive all ranks from one caller, without Ray."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from signal import SIGKILL
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from engine.config import EngineConfig
from engine.parallel.group import Group, host_store
from engine.runtime.device import use_gpu
from engine.runtime.runner import LaunchedStep, OpenWeights, Runner, open_files
from engine.runtime.start import in_use, start
from engine.types import AdapterLoad, InUse, Limits, StepPlan, StepResult

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"


class _Deferred(NamedTuple):
    result: Callable[[], StepResult]


class ThreadRanks:
    """An `engine.core.Executor` for one rank, or for several on a CPU."""

    def __init__(self, config: EngineConfig, weights: OpenWeights = open_files) -> None:
        size, store, device = config.num_shard, dist.HashStore(), _device(config, rank=0)
        self._threads = ThreadPoolExecutor(size, "shard")
        groups = _results(self._threads.submit(Group.connect, store, r, size, device, _LOOPBACK) for r in range(size))
        self.runners = [Runner(config, group, device, size, weights) for group in groups]
        self.limits = self._on_each(start)
        self.in_use = in_use(self.runners[0])

    def submit(self, plan: StepPlan) -> _Deferred:
        """On a CPU the step runs only when its result is asked for, so that it does not delay the previous result."""
        if self.runners[0].synchronous:
            return _Deferred(partial(self.step, plan))
        return _Deferred(self._launch(plan).result)

    def step(self, plan: StepPlan) -> StepResult:
        return self._launch(plan).result()

    def read_adapter(self, load: AdapterLoad) -> None:
        for runner in self.runners:
            runner.adapters.read(load)

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        return self._on_each(lambda runner: runner.launch(plan))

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
    """An `engine.core.Executor` with a process for each rank.

    If there are more ranks than GPUs, they share the GPUs and use gloo, since NCCL does not allow sharing.
    """

    def __init__(self, config: EngineConfig, weights: OpenWeights = open_files) -> None:
        self._store = host_store(_LOOPBACK)
        spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._workers = [ProcessPoolExecutor(1, spawn) for _ in range(config.num_shard)]
        self._pids = _results(worker.submit(os.getpid) for worker in self._workers)
        with self._closing_on_failure():
            port = self._store.port
            _results(worker.submit(_load, config, r, port, weights) for r, worker in enumerate(self._workers))
            self.limits, self.in_use = _results(worker.submit(_start) for worker in self._workers)[0]
        self._submitted = 0

    def submit(self, plan: StepPlan) -> _Deferred:
        self._submitted = number = self._submitted + 1
        launches = [worker.submit(_launch, number, plan) for worker in self._workers]

        def result() -> StepResult:
            with self._closing_on_failure():
                _results(launches)
                return self._workers[0].submit(_result, number).result()

        return _Deferred(result)

    def step(self, plan: StepPlan) -> StepResult:
        return self.submit(plan).result()

    def read_adapter(self, load: AdapterLoad) -> None:
        _results(worker.submit(_read_adapter, load) for worker in self._workers)

    def close(self) -> None:
        while self._pids:  # killed, since one may be waiting in a collective for another that has failed
            with suppress(ProcessLookupError):
                os.kill(self._pids.pop(), SIGKILL)
        for worker in self._workers:
            worker.shutdown()

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _results(submitted: Iterable[Future[T]]) -> list[T]:
    futures = list(submitted)
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()  # raise now: the other ranks may be waiting for the one that failed
    return [future.result() for future in futures]


def _device(config: EngineConfig, rank: int) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    return use_gpu(rank % max(1, torch.cuda.device_count()) if config.num_shard > 1 else None)


# The rest runs in the worker processes.

_runner: Runner
_launched: dict[int, LaunchedStep] = {}


def _load(config: EngineConfig, rank: int, port: int, weights: OpenWeights) -> None:
    global _runner
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device, size = _device(config, rank), config.num_shard
    sharers = -(-size // max(1, torch.cuda.device_count() if device.type == "cuda" else 1))
    group = Group.connect(dist.TCPStore(_LOOPBACK, port), rank, size, device, _LOOPBACK, own_gpu=sharers == 1)
    _runner = Runner(config, group, device, sharers, weights)


def _start() -> tuple[Limits, InUse]:
    return start(_runner), in_use(_runner)


def _read_adapter(load: AdapterLoad) -> None:
    _runner.adapters.read(load)


def _launch(number: int, plan: StepPlan) -> None:
    launched = _runner.launch(plan)
    if _runner.group.rank == 0:
        _launched[number] = launched


def _result(number: int) -> StepResult:
    return _launched.pop(number).result()

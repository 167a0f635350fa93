"""The `Shard` actor: one rank of a model replica."""

import gc
import os

import psutil
import ray

from deployments.replica.head_start import start_compiling, start_download
from deployments.telemetry import status
from deployments.telemetry.logs import configure_logging
from deployments.transport.framing import Address
from deployments.transport.step_link import Listener
from engine.config import EngineConfig
from engine.types import AdapterLoad, Limits


class Shard:
    """The methods import torch themselves, so that a process that only names this class need not load it.

    All but `ping` and `read_adapter` run on one thread, which matters since torch's thread pool belongs to its caller.
    """

    def __init__(self, config: EngineConfig, rank: int, json_output: bool) -> None:
        configure_logging(json_output)
        self._config, self._rank = config, rank
        self._host = ray.util.get_node_ip_address()
        start_download(config)  # `load` waits for both, and reports any failure
        start_compiling(config)
        import torch  # noqa: F401 (or the other ranks would begin to import it only when rank 0 has finished)

    @ray.method(concurrency_group="probe")
    def ping(self) -> int:
        """Returns how many blocks of the model this rank has finished. It answers during a step too."""
        return self._runner.group.progress.finished()

    @ray.method(concurrency_group="adapters")
    def read_adapter(self, load: AdapterLoad) -> None:
        self._runner.adapters.read(load)

    def host(self) -> tuple[str, int, str]:
        """Returns this node's id, its physical cores and this shard's GPU. Hyperthreads do not speed up a matmul."""
        self._gpu = str(ray.get_gpu_ids()[0]) if self._config.device == "cuda" else ""
        return (
            ray.get_runtime_context().get_node_id(),
            psutil.cpu_count(logical=False) or os.cpu_count() or 1,
            self._gpu,
        )

    def host_store(self) -> tuple[str, int]:
        """Runs on rank 0. It opens the store through which the ranks find each other, and returns its address."""
        from engine.parallel.group import host_store

        self._store = host_store(self._host)
        return self._host, self._store.port

    def load(self, store_address: tuple[str, int], threads: int, ranks_on_host: int, gpus: list[str]) -> None:
        """`gpus` lists the GPUs of all of this replica's shards on this node."""
        import torch

        from engine.parallel.group import Group
        from engine.runtime.device import use_gpu
        from engine.runtime.runner import Runner

        torch.set_num_threads(threads)
        device = torch.device("cpu")
        if self._config.device == "cuda":
            # Ray shows an actor only its own GPU, and then the shards could not read each other's memory.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            device = use_gpu(gpus.index(self._gpu))
        store = torch.distributed.TCPStore(*store_address)
        group = Group.connect(store, self._rank, self._config.num_shard, device, self._host)
        self._runner = Runner(self._config, group, device, sharers=ranks_on_host if device.type == "cpu" else 1)

    def start(self) -> Limits:
        from engine.runtime.start import in_use, start

        runner, config = self._runner, self._config
        limits = start(runner)
        kernels, graph_sizes, _ = in_use(runner)
        fell_back = any(part.fell_back for part in (runner.kernels, runner.precision, runner.group))
        if config.may_use_native_kernels:
            fell_back |= not runner.precision.native
        status.report(status.ShardStarted(self._rank, kernels, graph_sizes, fell_back, runner.graphs.fell_back))
        return limits

    def listen(self) -> Address:
        self._listener = Listener(self._host)
        return self._listener.address

    def run(self) -> None:
        """Runs the replica's plans until it disconnects."""
        gc.freeze()  # a full collection would otherwise walk all of torch, in the middle of a step
        self._listener.serve(self._runner.launch, answers=self._rank == 0, overlaps=not self._runner.synchronous)

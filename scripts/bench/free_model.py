"""The real server around a decoder that costs nothing, so that only the plumbing is measured.

Import this only once the variables of `loopback_environment` are set.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from ray import serve

from deployments import app
from deployments.cli.local_ray import local_ray
from deployments.cli.server_process import free_port
from deployments.cluster.affinity import footprint
from deployments.ingress.deployment import Ingress
from deployments.replica import shard_group
from deployments.replica.deployment import ReplicaDeployment
from deployments.replica.replica import model_name
from deployments.replica.shard import Shard
from deployments.settings import Settings
from deployments.telemetry.record import Record
from deployments.transport import relay
from deployments.transport.framing import Address
from engine.tokenizer import Tokenizer
from engine.types import Limits, Output, Request, StepPlan
from scripts.bench.streaming import SIGN

_APPLICATION = "free"
_IN_PROCESS = Address("", 0, b"")


class FreeDecoder:
    """It always gives the same token.

    Batches are still built and sampled, and one collective keeps the ranks in step.
    """

    def __init__(self, runner: Any) -> None:
        import torch

        self._group, self._hidden = runner.group, torch.zeros(2**16, 1)
        self._logits = torch.zeros(runner.config.max_batch_size, runner.spec.text.vocab_size)
        self._logits[:, Tokenizer(runner.config.checkpoint.metadata_folder()).encode(SIGN.decode())] = 1

    def __call__(self, batch: Any, *_: Any) -> Any:
        return self._group.all_reduce(self._hidden[: len(batch.layout.kv_lengths)])

    def logits(self, hidden: Any) -> Any:
        return None if self._group.rank else self._logits[: len(hidden)]


class FreeShard(Shard):
    def start(self) -> Limits:
        limits = super().start()
        self._runner.text = FreeDecoder(self._runner)  # type: ignore[assignment]
        return limits


class _RelayOrQueues:
    def __init__(self, sender: relay.Sender) -> None:
        self._sender = sender
        self.queues: dict[str, asyncio.Queue[Output | None]] = {}

    async def connect(self, address: Address) -> None:
        if address != _IN_PROCESS:
            await self._sender.connect(address)

    def send(self, items: Iterable[tuple[Address, str, relay.Update]]) -> None:
        if not self.queues:
            return self._sender.send(items)
        for _, request_id, event in items:
            if isinstance(event, Output):
                self.queues[request_id].put_nowait(event)


class TimedReplica(ReplicaDeployment):
    """Notes when each step is sent, and can also answer with a Serve generator."""

    async def __init__(self, *args: Any) -> None:  # type: ignore[misc]
        with patch.object(shard_group, "Shard", FreeShard):
            await super().__init__(*args)
        self._sent: list[tuple[float, int]] = []
        self._either, send = _RelayOrQueues(self._replica._relay), self._shards.step

        def noting(plan: StepPlan) -> Any:
            self._sent.append((time.perf_counter(), len(self._replica._scheduler.running)))
            return send(plan)

        self._replica._relay, self._shards.step = self._either, noting  # type: ignore[assignment, method-assign]

    async def take_steps(self, **_: Any) -> list[tuple[float, int]]:
        """Returns each step's time, and how many sequences were running."""
        steps, self._sent = self._sent, []
        return steps

    async def stream(self, request: Request, **routing: Any) -> AsyncGenerator[Output, None]:
        queue = self._either.queues[request.id] = asyncio.Queue()
        call = asyncio.create_task(self.generate(request, _IN_PROCESS, **routing))
        call.add_done_callback(lambda _: queue.put_nowait(None))
        while output := await queue.get():
            yield output
        del self._either.queues[request.id]
        yield Output(*call.result()[-1])


class GeneratorIngress(Ingress):
    """Can take each request's tokens from a Serve generator, in place of the relay."""

    async def __init__(self, settings: Settings, config: Any, handle: Any, *others: Any) -> None:  # type: ignore[misc]
        await super().__init__(settings, config, handle, *others)
        self._streams, self._name = handle.options(stream=True), model_name(config)
        self._relayed = self._model.generate

    async def use_generators(self, on: bool) -> None:
        self._model.generate = self._generated if on else self._relayed  # type: ignore[method-assign]

    async def _generated(self, request: Request, stream: bool, record: Record) -> AsyncGenerator[list[Output], None]:
        async for output in self._streams.stream.remote(request, model=self._name, pieces=footprint(request)):
            yield [output]


class FreeServer:
    def __init__(self, settings: Settings) -> None:
        from deployments.cli.serve import start_serve  # the replicas need none of the command line

        self.url = f"http://127.0.0.1:{settings.port}/v1/chat/completions"
        self._config = app.engine_config(settings, gpus=0)
        start_serve(settings)
        with patch.multiple(app, ReplicaDeployment=TimedReplica, Ingress=GeneratorIngress):
            self._ingress = serve.run(app.bind(settings, self._config, start_attempts=1), name=_APPLICATION)
        self._scheduler = serve.get_deployment_handle("Scheduler", _APPLICATION)

    def use_generators(self, on: bool) -> None:
        self._ingress.use_generators.remote(on).result()

    def take_steps(self) -> list[tuple[float, int]]:
        return self._scheduler.take_steps.remote(model=model_name(self._config)).result()

    def cpu_seconds(self) -> dict[str, float]:
        """Returns the CPU time used so far by each kind of process."""
        seconds = dict.fromkeys(("Shard", "Scheduler", "Ingress", "Proxy", "other"), 0.0)
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                title = " ".join(process.cmdline()[:1])
                seconds[next((kind for kind in seconds if kind in title), "other")] += sum(process.cpu_times()[:2])
        return seconds


@contextmanager
def free_server(**settings: Any) -> Iterator[FreeServer]:
    from scripts.models.standin import write_standin

    with tempfile.TemporaryDirectory() as folder, local_ray(echo_logs=False):
        write_standin("tiny", Path(folder))
        settings["cuda_graphs"] = (0,)  # a recorded step would replay the real decoder
        yield FreeServer(Settings(model_id=folder, device="cpu", dtype="float32", port=free_port(), **settings))

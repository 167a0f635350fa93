"""The scheduler deployment. One replica is one copy of the model: it owns its shards and drives their steps."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.cluster.affinity import Piece
from deployments.replica import watchdog
from deployments.replica.shard_group import ShardGroup
from deployments.settings import Settings
from deployments.telemetry.collector import Reporter
from deployments.telemetry.logs import configure_logging
from deployments.telemetry.replica import ReplicaObserver
from deployments.transport import relay
from engine.config import EngineConfig
from engine.core import EngineCore
from engine.output.detokenizer import TextStream
from engine.scheduling import scheduler
from engine.tokenizer import Tokenizer
from engine.types import Limits, Output, Request, StepPlan, StepResult

logger = logging.getLogger(__name__)


class OtherModel(Exception):
    """While a config update changes the model, an ingress can reach a replica of the other one."""


def model_name(config: EngineConfig) -> str:
    return ",".join([f"{config.model_id}@{config.revision}", *config.lora_adapters])


@dataclass
class _Call:
    """A request's open Serve call."""

    reply_to: relay.Address
    outputs: list[Output] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Scheduler:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, config: EngineConfig, metrics: DeploymentHandle
    ) -> None:
        configure_logging(settings.json_output)
        started, context = time.monotonic(), serve.get_replica_context()
        self._name, self._model = context.replica_id.unique_id, model_name(config)
        self._shards = ShardGroup(config, settings.json_output)
        limits, self._tokenizer = await asyncio.gather(
            self._shards.start(max(context.world_size, settings.replicas[1]), settings.cpus_per_shard),
            asyncio.to_thread(lambda: Tokenizer(config.checkpoint.metadata_folder())),
        )
        self._scheduler = scheduler.Scheduler(limits)
        self._observer = ReplicaObserver(self._scheduler, load_seconds=time.monotonic() - started)
        self._reporter = Reporter(metrics, self._observer.tally, self._observer.gauges)
        self._calls: dict[str, _Call] = {}
        self._relay = relay.Sender(self._drop_calls_of, self._drop_call)
        self._core = EngineCore(self._scheduler, self)
        watching = watchdog.watch(self._shards.ping, lambda: self._shards.running_step, settings.stuck_after(config))
        self._tasks = [asyncio.create_task(self._vital(work)) for work in (self._run(), watching)]

    async def generate(
        self, request: Request, reply_to: relay.Address, *, model: str, pieces: Sequence[Piece]
    ) -> relay.Returned:
        """All of a request's new outputs, which the relay has sent ahead but for the last. Cancelling cancels it.

        The call stays open throughout, since Serve routes, scales and drains by open calls.
        """
        self._require(model)
        await self._relay.connect(reply_to)
        rules = request.sampling
        work = self._core.add(request, TextStream(self._tokenizer, rules.stop, rules.skip_special_tokens))
        call = self._calls[request.id] = _Call(reply_to)
        try:
            self._observer.arrived(request, work, pieces)
            self._relay.send([(reply_to, request.id, relay.Notice(self._name, running=False))])
            await call.ended.wait()
            if not (call.outputs and call.outputs[-1].finish_reason):
                raise ConnectionError("The model replica's connection to the ingress closed.")
            return tuple(map(tuple, call.outputs))
        finally:
            del self._calls[request.id]
            self._core.cancel(request.id)

    async def limits(self, *, model: str, ping: bool) -> Limits:
        """With `ping`, this answers only if every shard does."""
        self._require(model)
        if ping:
            await self._shards.ping()
        return self._scheduler.limits

    async def check_health(self) -> None:
        """Serve replaces a replica that is too frozen to return from this. Every other fault ends the process."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._observer.load()._asdict()

    async def record_routing_stats(self) -> dict[str, Any]:
        # In whole seconds, since Serve tells every ingress of every change.
        return {"model": self._model, "backlog_seconds": round(self._observer.load().backlog_seconds)}

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):
            await self._reporter.close()

    async def _run(self) -> None:
        async for step in self._core.steps():
            self._deliver(step.outputs)
            if not step.skipped:
                self._observer.stepped(step.plan, step.seconds, step.vision_seconds)

    def submit(self, plan: StepPlan) -> asyncio.Future[StepResult]:
        """This makes the replica its core's executor: it tells the ingresses what starts, and then the shards."""
        if any(self._scheduler.running[new.request_id].alone for new in plan.admitted):
            return asyncio.create_task(self._send_after_ping(plan))  # the core plans nothing behind such a step
        return self._send(plan)

    async def _send_after_ping(self, plan: StepPlan) -> StepResult:
        await self._shards.ping()  # its request will be blamed if this step fails, so the shards must be sound first
        return await self._send(plan)

    def _send(self, plan: StepPlan) -> asyncio.Future[StepResult]:
        if admitted := [new.request_id for new in plan.admitted if new.request_id in self._calls]:
            started = relay.Notice(self._name, running=True)
            self._relay.send((self._calls[name].reply_to, name, started) for name in admitted)
        return self._shards.step(plan)

    def _deliver(self, outputs: list[tuple[str, Output]]) -> None:
        early: list[tuple[relay.Address, str, relay.Event]] = []
        for request_id, output in outputs:
            call = self._calls[request_id]
            call.outputs.append(output)
            if output.finish_reason:
                call.ended.set()
                early.append((call.reply_to, request_id, relay.Notice(self._name, running=False)))
            else:
                early.append((call.reply_to, request_id, output))
        self._relay.send(early)

    async def _vital(self, work: Awaitable[None]) -> None:
        """After any error the ranks may be out of step, so the replica ends itself.

        That fails its calls, takes it out of every router at once, and has Serve start another.
        """
        try:
            await work
        except Exception:
            logger.exception("The model replica failed, and will be replaced.")
            for task in self._tasks:
                task.cancel()
            self._shards.kill()
            ray.kill(ray.get_runtime_context().current_actor)

    def _drop_calls_of(self, ingress: relay.Address) -> None:
        for request_id, call in self._calls.items():
            if call.reply_to == ingress:
                self._drop_call(request_id)

    def _drop_call(self, request_id: str) -> None:
        if call := self._calls.get(request_id):
            self._core.cancel(request_id)
            call.ended.set()

    def _require(self, model: str) -> None:
        if model != self._model:
            raise OtherModel

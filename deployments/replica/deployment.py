"""The Serve deployment named "Scheduler". It starts the shards, puts a `Replica` on them, and ends it on a fault."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.replica import watchdog
from deployments.replica.replica import Replica, model_name
from deployments.replica.shard_group import ShardGroup
from deployments.settings import Settings
from deployments.telemetry.collector import Reporter
from deployments.telemetry.logs import configure_logging
from deployments.transport import relay
from engine.config import EngineConfig
from engine.scheduling.scheduler import Scheduler
from engine.tokenizer import Tokenizer
from engine.types import Limits

logger = logging.getLogger(__name__)


class ReplicaDeployment:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, config: EngineConfig, metrics: DeploymentHandle
    ) -> None:
        configure_logging(settings.json_output)
        started, context = time.monotonic(), serve.get_replica_context()
        self._shards = shards = ShardGroup(config, settings.json_output)
        limits, tokenizer = await asyncio.gather(
            shards.start(max(context.world_size, settings.replicas[1]), settings.cpus_per_shard),
            asyncio.to_thread(Tokenizer.from_config, config),
        )
        name, load_seconds = context.replica_id.unique_id, time.monotonic() - started
        self._replica = replica = Replica(name, model_name(config), Scheduler(limits), tokenizer, shards, load_seconds)
        self._reporter = Reporter(metrics, replica.observer.tally, replica.observer.gauges)
        watching = watchdog.watch(shards.ping, lambda: shards.running_step, settings.stuck_after(config))
        self._tasks = [asyncio.create_task(self._end_on_error(work)) for work in (replica.run(), watching)]

    async def generate(self, *args: Any, **kwargs: Any) -> relay.Returned:
        return await self._replica.generate(*args, **kwargs)

    async def limits(self, *, model: str, ping: bool) -> Limits:
        return await self._replica.limits(model=model, ping=ping)

    async def check_health(self) -> None:
        """Serve replaces a replica that is too frozen to return from this. Every other fault ends the process."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._replica.observer.load()._asdict()

    async def record_routing_stats(self) -> dict[str, Any]:
        # The backlog is rounded to whole seconds, because Serve tells every ingress of every change.
        return {"model": self._replica.model, "backlog_seconds": round(self._replica.observer.load().backlog_seconds)}

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):
            await self._reporter.close()

    async def _end_on_error(self, work: Awaitable[None]) -> None:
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

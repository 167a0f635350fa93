"""The Serve deployment named "Scheduler": a `ReplicaActor` that also reports its load and its metrics."""

from functools import partial
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.cluster.handover import Member, wait_as_replica
from deployments.replica.actor import ReplicaActor
from deployments.replica.prefetch import Prefetcher
from deployments.replica.remote_encoder import RemoteEncoder, encoder_name
from deployments.settings import Settings
from deployments.telemetry.collector import Reporter, look, may_be_updating
from deployments.telemetry.logs import configure_logging
from deployments.transport import relay
from engine.config import EngineConfig
from engine.types import Limits


class ReplicaDeployment(ReplicaActor):
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, config: EngineConfig, metrics: DeploymentHandle, encoders: DeploymentHandle | None
    ) -> None:
        configure_logging(settings.json_output)
        context = serve.get_replica_context()
        await self._start(settings, config, context.replica_id.unique_id, max(context.world_size, settings.replicas[1]))
        observer, model = self._replica.observer, self._replica.model
        if encoders:
            pool, calls = RemoteEncoder(encoders, encoder_name(config)), settings.encoder_replicas[1] + 1
            self._replica.prefetcher = Prefetcher(pool, settings.max_prefetched_image_tokens, calls, observer.tally)
        self._reporter = Reporter(metrics, observer.tally, observer.gauges, lambda: Member(model))
        if await may_be_updating():
            await wait_as_replica(partial(look, metrics), model)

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

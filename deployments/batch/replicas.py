"""A job's model replicas. They are the server's, but are plain Ray actors that the job's own process holds.

Ray Data does not remove a placement group that was made for one of its actors, and Serve's replicas outlive the job
that started them. These are removed when the job ends, and Ray removes them if it is killed.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.replica.actor import ReplicaActor
from deployments.settings import Settings
from deployments.telemetry.logs import configure_logging
from deployments.transport import relay
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.types import Limits

_MOST_CALLS = 100_000  # the workers' admission sets the real limit
_MOST_RESTARTS = 100


class BatchReplica(ReplicaActor):
    """Ray restarts it after a fault. It loads the model when it is first called."""

    def __init__(self, settings: Settings, config: EngineConfig, name: str) -> None:
        configure_logging(settings.json_output)
        self._arguments = settings, config, name, settings.replicas[1]
        self._starting: asyncio.Task[None] | None = None

    async def ready(self) -> None:
        self._starting = self._starting or asyncio.create_task(self._start(*self._arguments))
        try:
            await asyncio.shield(self._starting)
        except RayActorError:  # a shard was lost while it loaded
            self._end()
            await asyncio.Event().wait()

    async def generate(self, *args: Any, **kwargs: Any) -> relay.Returned:
        await self.ready()
        return await self._replica.generate(*args, **kwargs)

    async def limits(self, *, model: str, ping: bool) -> Limits:
        await self.ready()
        return await self._replica.limits(model=model, ping=ping)


class Replicas:
    def __init__(self, settings: Settings, config: EngineConfig, groups: list[PlacementGroup]) -> None:
        self._groups, self._patience = groups, settings.replica_wait_timeout
        self.actors: list[Any] = [
            ray.remote(BatchReplica)
            .options(
                num_cpus=group.bundle_specs[0]["CPU"],
                max_restarts=_MOST_RESTARTS,
                max_concurrency=_MOST_CALLS,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
            )
            .remote(settings, config, f"replica-{index}")
            for index, group in enumerate(groups)
        ]
        self._starts = [actor.ready.options(max_task_retries=2).remote() for actor in self.actors]

    def wait_for_the_first(self) -> None:
        """The others join as the cluster finds room for them."""
        if not ray.wait([group.ready() for group in self._groups], timeout=self._patience)[0]:
            raise SetupError(
                f"The cluster had no room for a model replica within {self._patience:g} seconds "
                f"(--replica-wait-timeout). One needs {self._groups[0].bundle_specs}."
            )
        try:
            ray.get(ray.wait(self._starts)[0])
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else None
            message = str(cause) if isinstance(cause, SetupError) else f"The model failed to start: {error}"
            raise SetupError(message) from None


@contextmanager
def start_replicas(settings: Settings, config: EngineConfig, bundles: list[dict[str, float]]) -> Iterator[Replicas]:
    groups = [placement_group(bundles, "PACK") for _ in range(settings.replicas[1])]
    try:
        yield Replicas(settings, config, groups)
    finally:
        for group in groups:
            remove_placement_group(group)

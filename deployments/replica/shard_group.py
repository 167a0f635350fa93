"""Starting a replica's shards in its placement group, and calling them as one."""

import asyncio
import contextvars
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.replica.shard import Shard
from deployments.telemetry.stages import Stages
from deployments.transport.step_link import Links
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.types import AdapterLoad, Limits, StepPlan, StepResult


class ShardGroup:
    def __init__(self, config: EngineConfig, json_output: bool) -> None:
        group = ray.util.get_current_placement_group()
        assert group is not None, "the scheduler deployment always has bundles"
        self._own_context = contextvars.copy_context()
        self._ping: asyncio.Task[list[int]] | None = None
        self._links = Links()
        self._cpus = sum(bundle["CPU"] for bundle in group.bundle_specs) / config.num_shard
        actor_class = ray.remote(concurrency_groups={"probe": 1, "adapters": 1})(Shard)  # type: ignore[call-overload]
        self._shards: list[Any] = [
            actor_class.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                enable_task_events=False,  # or Ray would record every step
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank + 1),
            ).remote(config, rank, json_output)
            for rank, bundle in enumerate(group.bundle_specs[1:])
        ]

    async def start(self, replicas: int, cpus_per_shard: float | None, stages: Stages) -> Limits:
        """Load the model. Shards share their host's cores and memory with those of the other `replicas`."""
        nodes, cores, gpus = zip(*await self._on_each(lambda shard, _: shard.host.remote()), strict=True)
        stages.ended("shard processes")
        hosts = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        # Serve spreads replicas evenly over the nodes.
        replicas_per_host = math.ceil(replicas / max(1, sum(cpus > 0 for cpus in hosts.values())))
        ranks = {
            node: max(own, min(own * replicas_per_host, int(hosts[node] / self._cpus)))  # no more than fit
            for node, own in Counter(nodes).items()
        }
        threads = [
            max(1, int(cpus_per_shard or min(hosts[node], cores[rank]) / ranks[node]))
            for rank, node in enumerate(nodes)
        ]
        visible = [[gpu for other, gpu in zip(nodes, gpus, strict=True) if other == node] for node in nodes]
        try:
            store = await self._shards[0].host_store.remote()
            await self._on_each(
                lambda shard, rank: shard.load.remote(store, threads[rank], ranks[nodes[rank]], visible[rank])
            )
            stages.ended("weights")
            limits = await self._on_each(lambda shard, _: shard.start.remote())
        except RayTaskError as error:
            raise (error.cause if isinstance(error.cause, SetupError) else error) from None
        await self._links.connect(await self._on_each(lambda shard, _: shard.listen.remote()))
        for shard in self._shards:
            shard.run.remote()
        stages.ended("kernels and warm-up")
        return limits[0]

    def step(self, plan: StepPlan) -> asyncio.Future[StepResult]:
        """Sends the plan at once, behind any that are still running."""
        return self._links.send(plan)

    async def read_adapter(self, load: AdapterLoad) -> None:
        """Waits for every shard even if one fails, so that none is still reading when the slot is given out again."""
        reads = (shard.read_adapter.remote(load) for shard in self._shards)
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result.cause if isinstance(result, RayTaskError) else result

    @property
    def running_step(self) -> int | None:
        """Returns the number of the oldest step that has not ended."""
        return self._links.running

    async def ping(self) -> list[int]:
        """Returns how many blocks of the model each shard has finished."""
        if not self._ping or self._ping.done():
            # When a Serve call is cancelled, Ray cancels the actor calls made in its context, and a burst of that
            # stalls the shards' later calls. So a health probe that leaves must not be able to cancel a ping.
            pinging = self._on_each(lambda shard, _: shard.ping.remote())
            self._ping = asyncio.create_task(pinging, context=self._own_context.copy())
        return await asyncio.shield(self._ping)

    def kill(self) -> None:
        self._links.close()
        for shard in self._shards:
            ray.kill(shard)

    async def _on_each(self, call: Callable[[Any, int], Any]) -> list[Any]:
        """Raises as soon as one shard does, because the others may be waiting for it in a collective."""
        return await asyncio.gather(*(call(shard, rank) for rank, shard in enumerate(self._shards)))

"""`ReplicaActor`: a Ray actor that starts the shards, puts a `Replica` on them, and ends itself on a fault."""

import asyncio
import logging
from collections.abc import Awaitable

import ray

from deployments.replica import watchdog
from deployments.replica.replica import Replica, model_name
from deployments.replica.shard_group import ShardGroup
from deployments.settings import Settings
from deployments.telemetry.stages import Stages
from engine.config import EngineConfig
from engine.scheduling.scheduler import Scheduler
from engine.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class ReplicaActor:
    """The base of the server's replicas and of a batch job's. It must run in the first bundle of a placement group."""

    async def _start(self, settings: Settings, config: EngineConfig, name: str, replicas: int) -> None:
        stages = Stages()
        self._shards = shards = ShardGroup(config, settings.json_output)
        limits, vocabulary = await asyncio.gather(
            shards.start(replicas, settings.cpus_per_shard, stages),
            asyncio.to_thread(lambda: Vocabulary.load(config.checkpoint.metadata_folder())),
        )
        logger.info("The replica started in %s.", stages)
        self._replica = Replica(name, model_name(config), Scheduler(limits), vocabulary, shards, stages.seconds)
        watching = watchdog.watch(shards.ping, lambda: shards.running_step, settings.stuck_after(config))
        self._tasks = [asyncio.create_task(self._end_on_error(work)) for work in (self._replica.run(), watching)]

    async def _end_on_error(self, work: Awaitable[None]) -> None:
        """After any error the ranks may be out of step, so the replica ends itself.

        That fails its calls, takes it out of every router at once, and has another started.
        """
        try:
            await work
        except Exception:
            logger.exception("The model replica failed, and will be replaced.")
            for task in self._tasks:
                task.cancel()
            self._end()

    def _end(self) -> None:
        self._shards.kill()
        ray.kill(ray.get_runtime_context().current_actor, no_restart=False)  # Serve's actors have no restarts to use

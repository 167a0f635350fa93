"""`ReplicaPool`: what Serve's handle is to an ingress, for a batch job's worker."""

import asyncio
import logging
import random
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray.exceptions import ActorDiedError, RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_RESTART_SECONDS = 30  # Ray reports a restart as a death at first, so only a lasting one is final


class ReplicaPool:
    """Each call goes to the ready replica that has the fewest of this worker's calls."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors
        self._calls = dict.fromkeys(random.sample(range(len(actors)), len(actors)), 0)  # so workers break ties apart
        self._starts = [asyncio.create_task(self._started(actor)) for actor in actors]
        self.generate, self.limits = (
            SimpleNamespace(remote=partial(self._remote, method)) for method in ("generate", "limits")
        )

    async def wait_for_one(self) -> list[int]:
        """The indices of the replicas that are ready. Raises if none ever will be."""
        while not (ready := [i for i in self._calls if self._starts[i].done() and self._starts[i].result()]):
            if not (starting := [start for start in self._starts if not start.done()]):
                raise DeploymentUnavailableError(None)  # type: ignore[arg-type]
            await asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED)
        return ready

    def _remote(self, method: str, *args: Any, **kwargs: Any) -> asyncio.Task[Any]:
        return asyncio.create_task(self._call(method, args, kwargs))

    async def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index = min(await self.wait_for_one(), key=self._calls.__getitem__)
        actor, start = self._actors[index], self._starts[index]
        self._calls[index] += 1
        try:
            return await getattr(actor, method).remote(*args, **kwargs)
        except RayActorError:
            if self._starts[index] is start:
                self._starts[index] = asyncio.create_task(self._started(actor))
            raise
        finally:
            self._calls[index] -= 1

    async def _started(self, actor: Any) -> bool:
        """Waits until the replica has loaded the model, or returns false if it never will."""
        deaths = 0
        while deaths * _RETRY_SECONDS < _RESTART_SECONDS:
            try:
                await actor.ready.remote()
                return True
            except RayTaskError as error:
                logger.warning("A model replica failed to start: %s", error.cause)
                break
            except RayActorError as error:
                deaths += isinstance(error, ActorDiedError)
                await asyncio.sleep(_RETRY_SECONDS)
        return False

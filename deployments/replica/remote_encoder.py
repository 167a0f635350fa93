"""`RemoteEncoder` sends images to the pool of encoders, and gives up quickly when the pool cannot take them."""

import asyncio
import contextvars
import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.cluster.affinity import Piece
from engine.config import EngineConfig
from engine.types import Features, Image

logger = logging.getLogger(__name__)

MAX_TRIES = 2  # so that an image which kills encoders kills no more than this
PING_SECONDS = 1.0  # between pings, and the time after which another encoder is asked too
_ENCODERS_ASKED = 3


def encoder_name(config: EngineConfig) -> str:
    """It covers the whole config, so no setting that changes the features can be left out."""
    return hashlib.sha256(repr(config).encode()).hexdigest()


class RemoteEncoder:
    """A pass can rightly take minutes on a CPU, so a call has no time limit. It waits while the pool answers pings.

    Serve holds a call for as long as there is no encoder of this model, and only a ping can tell that from a queue.
    """

    def __init__(self, encoders: DeploymentHandle, model: str, put: Callable[[list[Image]], Any] = ray.put) -> None:
        self._encoders, self._model, self._put = encoders, model, put
        self._own_context = contextvars.copy_context()
        self._calls: set[asyncio.Task[Any]] = set()
        self._watching: asyncio.Task[None] | None = None
        self.up = True

    async def encode(self, images: list[Image]) -> list[Features] | None:
        """Returns None if the pool cannot encode them."""
        try:
            # Passed as they are, the pixels would be copied into the object store on the loop that plans the steps.
            stored = await asyncio.to_thread(self._put, images)
        except RayError:  # the store is full
            return None
        pieces = [Piece(image.key.encode(), image.num_tokens, True) for image in images]
        for _ in range(MAX_TRIES):
            if not self.up:
                break
            call = self._start("encode", stored, pieces=pieces)
            self._calls.add(call)
            if not self._watching or self._watching.done():
                self._watching = asyncio.create_task(self._watch(), context=self._own_context.copy())
            try:
                await asyncio.wait([call])
            finally:
                self._calls.remove(call)
                call.cancel()
            if features := _result(call):
                return features
        return None

    async def _watch(self) -> None:
        """While the pool is down the pings go on. They are what starts a pool that has scaled to zero."""
        while True:
            await asyncio.sleep(PING_SECONDS)
            if self.up and not self._calls:
                return
            was_up, self.up = self.up, await self._answers()
            if self.up and not was_up:
                logger.info("An encoder answers again, so images go to the pool.")
            elif was_up and not self.up:
                logger.warning("No encoder of this model answers. The shards encode images until one does.")
                for call in self._calls:
                    call.cancel()

    async def _answers(self) -> bool:
        """Asks one more encoder each second, since one may be frozen, or of another model.

        While the pool is down it asks only one, because the autoscaler counts a waiting ping as load.
        """
        pings: list[asyncio.Task[Any]] = []
        try:
            for _ in range(_ENCODERS_ASKED if self.up else 1):
                pings.append(self._start("ping"))
                await asyncio.wait(pings[-1:], timeout=PING_SECONDS)
                if any(map(_result, pings)):
                    return True
            return False
        finally:
            for ping in pings:
                ping.cancel()

    def _start(self, method: str, *args: Any, **kwargs: Any) -> asyncio.Task[Any]:
        """Calls outside the request's context, since several requests may share a call and Ray would cancel it."""

        async def call() -> Any:
            response = getattr(self._encoders, method).remote(*args, model=self._model, **kwargs)
            try:
                return await response
            except asyncio.CancelledError:
                with suppress(RayError, RayServeException):  # cancelling re-raises any error from routing the call
                    response.cancel()
                raise

        task = asyncio.create_task(call(), context=self._own_context.copy())
        task.add_done_callback(_result)  # or asyncio would log an error that nobody read
        return task


def _result(call: asyncio.Task[Any]) -> Any:
    """None unless it has succeeded. Serve logs why a call failed."""
    return call.result() if call.done() and not (call.cancelled() or call.exception()) else None

"""The scheduler deployment. One replica is one copy of the model: it owns its shards and drives their steps."""

import asyncio
import contextvars
import logging
from dataclasses import dataclass, field

from ray import serve

from deployments import relay
from deployments.logs import configure_logging
from deployments.shard_group import ShardGroup
from engine.config import EngineConfig
from engine.inputs.text_stream import TextStream
from engine.inputs.tokenizer import Tokenizer
from engine.scheduling import scheduler
from engine.types import Limits, Output, Request

logger = logging.getLogger(__name__)


@dataclass
class _Call:
    """A request's open Serve call."""

    stream_to: relay.Address | None
    outputs: list[Output] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Scheduler:
    async def __init__(self, config: EngineConfig, cpus_per_shard: float | None) -> None:  # type: ignore[misc]
        configure_logging()
        self._shards = ShardGroup(config)
        limits, self._tokenizer = await asyncio.gather(
            self._shards.start(serve.get_replica_context().world_size, cpus_per_shard),
            asyncio.to_thread(lambda: Tokenizer(config.checkpoint.metadata_folder())),
        )
        self._scheduler = scheduler.Scheduler(limits)
        self._calls: dict[str, _Call] = {}
        self._relay = relay.Sender()
        self._wake = asyncio.Event()
        self._failure: str | None = None
        self._probe: asyncio.Task[None] | None = None
        self._own_context = contextvars.copy_context()
        self._loop = asyncio.create_task(self._run())

    async def generate(self, request: Request, stream_to: relay.Address | None) -> list[Output]:
        """All of a request's outputs. Cancelling the call cancels the request.

        The call stays open throughout, since Serve routes, scales and drains by open calls.
        """
        if stream_to:
            await self._relay.connect(stream_to)
        self._raise_if_failed()
        self._scheduler.add(request, TextStream(self._tokenizer, request.sampling.stop))
        call = self._calls[request.id] = _Call(stream_to)
        try:
            if stream_to:
                self._relay.send([(stream_to, request.id, 0, None)])
            self._wake.set()
            await call.ended.wait()
            if not (call.outputs and call.outputs[-1].finish_reason):
                self._raise_if_failed()
            return call.outputs
        finally:
            del self._calls[request.id]
            self._scheduler.cancel(request.id)

    async def limits(self) -> Limits:
        """Answers only while the model can."""
        await self.check_health()
        return self._scheduler.limits

    async def check_health(self) -> None:
        """Serve calls this too, and replaces the replica, shards and all, when it raises."""
        if not self._failure:
            if not self._probe or self._probe.done():
                # When a call is cancelled, Ray cancels the calls made in its context. A client that leaves must
                # not be able to make a ping fail, so the ping runs in the replica's own.
                self._probe = asyncio.create_task(self._ping(), context=self._own_context.copy())
            await asyncio.shield(self._probe)
        self._raise_if_failed()

    async def _ping(self) -> None:
        try:
            await self._shards.ping()
        except Exception as error:
            self._fail(error)

    async def _run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                while self._scheduler.has_work:
                    result = await self._shards.step(self._scheduler.plan())
                    self._deliver(self._scheduler.finish_step(result))
                self._wake.clear()
        except Exception as error:
            self._fail(error)

    def _deliver(self, outputs: dict[str, Output]) -> None:
        streamed = []
        for request_id, output in outputs.items():
            call = self._calls[request_id]
            if output.finish_reason:
                call.ended.set()
            elif call.stream_to:
                streamed.append((call.stream_to, request_id, len(call.outputs), output))
            call.outputs.append(output)
        self._relay.send(streamed)

    def _fail(self, error: Exception) -> None:
        """After any error the ranks may be out of step, so the replica is of no more use."""
        if self._failure:
            return
        logger.error("The model replica failed, and will be replaced.", exc_info=error)
        self._failure = type(error).__name__
        self._shards.kill()
        for call in self._calls.values():
            call.ended.set()

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise RuntimeError(f"The model replica failed with {self._failure}.")

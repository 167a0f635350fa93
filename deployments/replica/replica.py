"""`Replica`: one copy of the model, serving calls. It needs no Ray, so the tests run it in their own process."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from deployments.cluster.affinity import Piece
from deployments.replica.adapters import AdapterReader
from deployments.replica.prefetch import Prefetcher
from deployments.telemetry.replica import ReplicaObserver
from deployments.transport import relay
from deployments.transport.framing import Address
from engine.config import EngineConfig
from engine.core import EngineCore
from engine.output.detokenizer import Detokenizer
from engine.scheduling.scheduler import Scheduler
from engine.tokenizer import Tokenizer
from engine.types import AdapterLoad, Limits, Output, Request, StepPlan, StepResult
from engine.vocabulary import Vocabulary


class OtherModel(Exception):
    """The call is for another model. That can happen while a config update replaces one model with another."""


def model_name(config: EngineConfig) -> str:
    """It covers what an ingress and a replica must agree on, and what must not change in the middle of an answer."""
    changes: list[object] = [
        config.hf_overrides,
        config.task != "auto" and config.task,
        config.language_model_only and "text only",
    ]
    changes += [config.quantize, config.fp8_activations and "fp8 activations", config.rope_scaling, config.rope_factor]
    changes += [f"{name}={value}" for name in ("dtype", "kv_cache_dtype") if (value := getattr(config, name)) != "auto"]
    changes += [config.lora_slots and f"adapters up to rank {config.max_lora_rank}"]
    return ",".join([f"{config.model_id}@{config.revision}", *config.lora_adapters, *map(str, filter(None, changes))])


class Shards(Protocol):
    def step(self, plan: StepPlan) -> asyncio.Future[StepResult]:
        """Sends the plan at once. Plans run in the order in which they were sent."""

    async def read_adapter(self, load: AdapterLoad) -> None:
        """Has every shard prepare an adapter, beside its steps."""

    async def ping(self) -> object:
        """Returns only if every shard answers."""


@dataclass
class _Call:
    """A request's open call."""

    reply_to: Address
    outputs: list[Output] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None
    features: ExitStack = field(default_factory=ExitStack)  # closing it lets go of what the encoders made for it


class Replica:
    """It feeds calls to an `EngineCore`, and relays each step's tokens to the ingresses that made those calls."""

    def __init__(
        self,
        name: str,
        model: str,
        scheduler: Scheduler,
        tokenizer: Tokenizer | Vocabulary,
        shards: Shards,
        load_seconds: float,
    ) -> None:
        self.model, self.observer = model, ReplicaObserver(scheduler, load_seconds)
        self._name, self._scheduler, self._tokenizer, self._shards = name, scheduler, tokenizer, shards
        self._calls: dict[str, _Call] = {}
        self._relay = relay.Sender(self._drop_calls_of, self._drop_call)
        self._core = EngineCore(scheduler, self)
        self._adapters = AdapterReader(self._core, lambda load: shards.read_adapter(load), self._drop_call)
        self.prefetcher: Prefetcher | None = None  # set with --disaggregated-encoder

    async def run(self) -> None:
        """Runs steps for ever. If this raises, the shards may be out of step and must not be used again."""
        async for step in self._core.steps():
            self._deliver(step.outputs)
            self._adapters.advance()
            if not step.skipped:
                self.observer.stepped(step.plan, step.seconds, step.vision_seconds)

    async def generate(
        self, request: Request, reply_to: Address, *, model: str, pieces: Sequence[Piece]
    ) -> relay.Returned:
        """Returns all of the request's new outputs. The relay has already sent all but the last to `reply_to`.

        The call stays open until the request ends, because Serve routes, scales and drains by counting open calls.
        Cancelling the call cancels the request.
        """
        self._require(model)
        await self._relay.connect(reply_to)
        work = self._core.add(request, Detokenizer.of(self._tokenizer, request.sampling))
        call = self._calls[request.id] = _Call(reply_to)
        try:
            self.observer.arrived(request, work, pieces)
            self._relay.send([(reply_to, request.id, relay.Notice(self._name, running=False))])
            if self.prefetcher and (images := self.prefetcher.wanted(request, work.images)):
                # Adding the request has checked it and shown what the caches lack. It waits outside the queue.
                self._core.cancel(request.id)
                await self.prefetcher.fetch(images, request.priority, call.features)
                if not call.ended.is_set():
                    self._core.add(request, Detokenizer.of(self._tokenizer, request.sampling))
            self._adapters.advance()
            await call.ended.wait()
            if not (call.outputs and call.outputs[-1].finish_reason):
                raise call.error or ConnectionError("The model replica's connection to the ingress closed.")
            return tuple(map(tuple, call.outputs))
        finally:
            del self._calls[request.id]
            call.features.close()
            self._core.cancel(request.id)
            self._adapters.advance()

    async def limits(self, *, model: str, ping: bool) -> Limits:
        """With `ping`, this answers only if every shard does."""
        self._require(model)
        if ping:
            await self._shards.ping()
        return self._scheduler.limits

    def submit(self, plan: StepPlan) -> asyncio.Future[StepResult]:
        """The replica is its core's executor, so that it can tell the ingresses which requests a step starts."""
        if any(self._scheduler.running[new.request_id].alone for new in plan.admitted):
            return asyncio.create_task(self._send_after_ping(plan))  # the core plans nothing behind such a step
        return self._send(plan)

    async def _send_after_ping(self, plan: StepPlan) -> StepResult:
        """A request that runs alone is blamed if its step fails, so first check that the shards are sound."""
        await self._shards.ping()
        return await self._send(plan)

    def _send(self, plan: StepPlan) -> asyncio.Future[StepResult]:
        if admitted := [new.request_id for new in plan.admitted if new.request_id in self._calls]:
            started = relay.Notice(self._name, running=True)
            self._relay.send((self._calls[name].reply_to, name, started) for name in admitted)
        if self.prefetcher:
            self.prefetcher.attach(plan)
        return self._shards.step(plan)

    def _deliver(self, outputs: list[tuple[str, Output]]) -> None:
        events: list[tuple[Address, str, relay.Update]] = []
        for request_id, output in outputs:
            call = self._calls[request_id]
            if not call.outputs:
                call.features.close()
            call.outputs.append(output)
            if output.finish_reason:
                call.ended.set()
                events.append((call.reply_to, request_id, relay.Notice(self._name, running=False)))
            else:
                events.append((call.reply_to, request_id, output))
        self._relay.send(events)

    def _drop_calls_of(self, ingress: Address) -> None:
        for request_id, call in self._calls.items():
            if call.reply_to == ingress:
                self._drop_call(request_id)

    def _drop_call(self, request_id: str, error: Exception | None = None) -> None:
        if call := self._calls.get(request_id):
            call.error = error
            self._core.cancel(request_id)
            call.ended.set()

    def _require(self, model: str) -> None:
        if model != self.model:
            raise OtherModel

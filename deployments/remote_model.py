"""The model as an ingress sees it: replicas behind a Serve handle, any of which may be lost at any moment."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from deployments import relay
from deployments.api.errors import ApiError, unavailable
from deployments.cluster.affinity import footprint
from deployments.scheduler import OtherModel, model_name
from deployments.settings import Settings
from deployments.telemetry.record import Record
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.types import Limits, Output, Request

logger = logging.getLogger(__name__)

LOSSES_BEFORE_TRIAL = 2  # a request that has lost this many replicas runs alone until its next token
MAX_LOSSES = 8
_PROBE_SECONDS = 3.0
_LIMITS_FRESH_SECONDS = 1.0
_RETRY_SECONDS = 0.2
_KEEP_ALIVE_SECONDS = 15.0
# Each write costs Serve's proxy about a millisecond of CPU, so tokens that come faster than this share one.
# The first and the last token never wait.
_WRITE_INTERVAL_SECONDS = 0.05


class _Attempt:
    """One call to one replica, and what the relay has said of it."""

    def __init__(self, request: Request, stream: bool, record: Record) -> None:
        self.request, self._stream, self._record = request, stream, record
        self.outputs: list[Output] = []
        self.queued = self.started = False
        self.changed = asyncio.Event()

    @property
    def ever_queued(self) -> bool:
        """By this attempt or an earlier one."""
        return self._record.replica is not None

    @property
    def on_trial(self) -> bool:
        return self.request.alone and self.started and not self.outputs

    def hear(self, event: relay.Event) -> None:
        if isinstance(event, Output):
            self.outputs.append(event)
            self._record.output_tokens += 1
            self._record.enter("generate")
        else:
            self.queued, self.started, self._record.replica = True, event.started, event.replica
            if event.started and self._record.stage == "queue":
                self._record.enter("prefill")
        if self._stream:
            self.changed.set()

    def on_return(self, returned: asyncio.Future[list[Output]]) -> None:
        if not returned.cancelled():
            returned.exception()  # marks it as seen: after a disconnect nobody reads it, and asyncio would log it
        self.changed.set()


class RemoteModel:
    """`deployments.api.service.Model`. Only a request for an answer wakes a model that is scaled to zero."""

    def __init__(self, scheduler: DeploymentHandle, settings: Settings, config: EngineConfig) -> None:
        self._scheduler, self._model = scheduler, model_name(config)
        self._patience, self._may_sleep = settings.replica_wait_timeout, settings.min_replicas == 0
        self._receiver = relay.Receiver(self._deliver)
        self._attempts: dict[str, _Attempt] = {}
        self._limits: Limits | None = None
        self._limits_time = -float("inf")
        self._failed_for_good = False

    async def listen(self, host: str) -> None:
        self._address = await self._receiver.listen(host)

    async def probe(self) -> Limits | None:
        if self._may_sleep and not self._failed_for_good:
            return self._limits
        return await self._ask_limits(_PROBE_SECONDS, ping=True)

    async def limits(self) -> Limits:
        if self._limits and time.monotonic() - self._limits_time < _LIMITS_FRESH_SECONDS:
            return self._limits
        return await self._ask_limits(self._patience, ping=False)

    async def generate(self, request: Request, stream: bool, record: Record) -> AsyncGenerator[list[Output], None]:
        """When a replica is lost, the request goes to another with the tokens that have arrived."""
        losses, deadline = 0, time.monotonic() + self._patience
        while True:
            attempt = _Attempt(request, stream, record)
            try:
                async with aclosing(self._follow(attempt, deadline)) as batches:
                    async for batch in batches:
                        yield batch
                return
            except (RayError, RayServeException) as error:
                self._raise_if_final(error)
                if not isinstance(_cause(error), OtherModel):
                    losses, deadline = losses + 1, time.monotonic() + self._patience
                    _raise_if_hopeless(attempt, losses, _cause(error))
                    record.resumes += 1
                    record.enter("resume")
            output_ids = (*request.output_ids, *(o.token_id for o in attempt.outputs if o.token_id is not None))
            alone = losses >= LOSSES_BEFORE_TRIAL
            # A new id, so that a replica which only seemed lost is not heard any more.
            request = replace(request, id=uuid.uuid4().hex, output_ids=output_ids, alone=alone)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, attempt: _Attempt, deadline: float) -> AsyncGenerator[list[Output], None]:
        """Yields all that arrived, even if the call then fails. It must be queued on a replica by `deadline`."""
        request, sent = attempt.request, 0
        self._attempts[request.id] = attempt
        call = self._scheduler.generate.remote(request, self._address, model=self._model, pieces=footprint(request))
        returned = asyncio.ensure_future(call)
        returned.add_done_callback(attempt.on_return)
        try:
            while not returned.done():
                left = _KEEP_ALIVE_SECONDS if attempt.queued else min(_KEEP_ALIVE_SECONDS, deadline - time.monotonic())
                if left <= 0:
                    raise self._waited_too_long()
                await _wait(attempt.changed, left)
                if attempt.ever_queued:
                    new, sent = attempt.outputs[sent:], len(attempt.outputs)
                    yield new
                    if new:
                        await asyncio.wait([returned], timeout=_WRITE_INTERVAL_SECONDS)
        finally:
            del self._attempts[request.id]
            if not returned.done():
                call.cancel()
                returned.cancel()
        if not returned.exception():
            for output in returned.result()[len(attempt.outputs) :]:
                attempt.hear(output)
        if attempt.outputs[sent:]:
            yield attempt.outputs[sent:]
        returned.result()

    def _deliver(self, request_id: str, event: relay.Event) -> None:
        if attempt := self._attempts.get(request_id):
            attempt.hear(event)

    async def _ask_limits(self, patience: float, ping: bool) -> Limits:
        try:
            # Not wait_for: in Python 3.11 it drops a cancellation that comes as the call ends, and the request of
            # a client that has left would then run on.
            async with asyncio.timeout(patience):
                while True:
                    call = self._scheduler.limits.remote(model=self._model, ping=ping)
                    try:
                        limits = await call
                        self._limits, self._limits_time, self._failed_for_good = limits, time.monotonic(), False
                        return limits
                    except (RayError, RayServeException) as error:
                        self._raise_if_final(error)
                    finally:
                        call.cancel()
                    await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError:
            now = unavailable("No model replica can answer now. It may be loading or restarting.")
            raise (now if ping else self._waited_too_long()) from None

    def _raise_if_final(self, error: Exception) -> None:
        if isinstance(cause := _cause(error), RequestError):
            raise cause from None
        if isinstance(error, DeploymentUnavailableError):
            self._failed_for_good = True
            raise unavailable("The model failed to start, or is being removed. The server's log says which.") from None

    def _waited_too_long(self) -> ApiError:
        return unavailable(f"No model replica was ready within {self._patience:g} seconds (--replica-wait-timeout).")


def _raise_if_hopeless(attempt: _Attempt, losses: int, cause: BaseException) -> None:
    if isinstance(cause, ConnectionError):
        logger.warning("%s", cause)
    elif attempt.on_trial:
        message = f"This request made the model fail: {losses} replicas were lost, the last while it ran alone."
        raise ApiError(500, message, code="request_kills_replicas", retry=False)
    if losses >= MAX_LOSSES:
        raise unavailable(f"This request lost its model replica {losses} times.", retry=False)


def _cause(error: Exception) -> BaseException:
    return error.cause if isinstance(error, RayTaskError) else error


async def _wait(event: asyncio.Event, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
        event.clear()

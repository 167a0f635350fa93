"""`RemoteModel` sends a request to one of the model's replicas, and resumes it on another if that one is lost."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from deployments.cluster.affinity import footprint
from deployments.ingress.errors import ApiError, unavailable
from deployments.ingress.model_status import FAILED_TO_START, ModelStatus, cancel
from deployments.replica.replica import OtherModel, model_name
from deployments.settings import Settings
from deployments.telemetry.record import Record
from deployments.transport import relay
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.types import Limits, Output, Request

logger = logging.getLogger(__name__)

LOSSES_BEFORE_TRIAL = 2  # a request that has lost this many replicas runs alone until its next token
MAX_LOSSES = 8
FORGIVING_TOKENS = 256  # an attempt that produces this many tokens resets the count of losses
MAX_RESUMES = 32  # this counts every resume, whatever its cause, and is never reset
_RETRY_SECONDS = 0.2
_WAKE_SECONDS = 2.0
# Each write costs Serve's proxy about a millisecond of CPU, so tokens that come faster than this share one.
# The first and the last token never wait.
_WRITE_INTERVAL_SECONDS = 0.05
# This limit is for all streams together. More writes would only queue in the proxy, ahead of new requests.
_WRITES_PER_SECOND = 1000


class _Attempt:
    """One call to one replica, with the events that the relay has delivered for it."""

    def __init__(self, request: Request, stream: bool, record: Record) -> None:
        self.request, self._stream, self._record = request, stream, record
        self.outputs: list[Output] = []
        self.queued = self.running = False
        self.changed = asyncio.Event()

    @property
    def caller(self) -> str:
        return self._record.id

    @property
    def ever_queued(self) -> bool:
        """Whether a replica has queued the request, in this attempt or an earlier one."""
        return self._record.replica is not None

    @property
    def on_trial(self) -> bool:
        return self.request.alone and self.running and not self.outputs

    def hear(self, event: relay.Update) -> None:
        if isinstance(event, Output):
            self.outputs.append(event)
            self._record.output_tokens += event.token_id is not None
            self._record.enter("generate")
        else:
            self.queued, self.running, self._record.replica = True, event.running, event.replica
            if event.running and self._record.stage == "queue":
                self._record.enter("prefill")
        if self._stream:
            self.changed.set()

    def on_return(self, returned: asyncio.Future[relay.Returned]) -> None:
        if not returned.cancelled():
            # This marks the error as seen. After a disconnect nobody reads it, and asyncio would log it.
            returned.exception()
        self.changed.set()


class RemoteModel:
    """`deployments.ingress.service.Model`. Only a request for an answer wakes a model that is scaled to zero."""

    def __init__(self, scheduler: DeploymentHandle, settings: Settings, config: EngineConfig) -> None:
        self._scheduler, self.name = scheduler, model_name(config)
        self.status = ModelStatus(partial(self._call, "limits"), settings)
        self._attempts: dict[str, _Attempt] = {}
        self._receiver = relay.Receiver(self._deliver, self._attempts.__contains__)
        self._own_context = contextvars.copy_context()
        self._cut = False
        self._pausing = 0

    async def listen(self, host: str) -> None:
        self._address = await self._receiver.listen(host)

    async def probe(self) -> Limits | None:
        return await self.status.probe()

    async def limits(self) -> Limits:
        return await self.status.limits()

    @property
    def sent_for_good(self) -> int:
        """How many of the callers' requests will make no further call, unless a replica is lost."""
        callers: dict[str, bool] = {}
        for attempt in self._attempts.values():
            final = attempt.queued and not attempt.request.sampling.repetition_retries
            callers[attempt.caller] = final and callers.get(attempt.caller, True)
        return sum(callers.values())

    def cut(self) -> None:
        """End every answer that is in progress, with an error."""
        self._cut = True
        for attempt in self._attempts.values():
            attempt.changed.set()

    async def generate(self, request: Request, stream: bool, record: Record) -> AsyncGenerator[list[Output], None]:
        """When a replica is lost, the request goes to another with the tokens that have arrived."""
        losses, resumes, deadline = 0, 0, self.status.deadline()
        while True:
            attempt = _Attempt(request, stream, record)
            try:
                async with aclosing(self._follow(attempt, deadline)) as batches:
                    async for batch in batches:
                        yield batch
                return
            except (RayError, RayServeException) as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                self.status.doubt_limits()
                losses = _losses_after(attempt, losses, cause)
                if isinstance(cause, OtherModel):
                    self.status.raise_if_waiting_is_useless(deadline)
                elif resumes == MAX_RESUMES:
                    raise unavailable(
                        f"This request lost its model replica {resumes + 1} times.", retry=False
                    ) from None
                else:
                    resumes, deadline = resumes + 1, self.status.deadline()
                    record.resumes += 1
                    record.enter("resume")
            output_ids = (*request.output_ids, *(o.token_id for o in attempt.outputs if o.token_id is not None))
            alone = losses >= LOSSES_BEFORE_TRIAL
            # The request gets a new id, so that events from a replica that only seemed lost are ignored.
            request = replace(request, id=uuid.uuid4().hex, output_ids=output_ids, alone=alone)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, attempt: _Attempt, deadline: float) -> AsyncGenerator[list[Output], None]:
        """Yields every output that arrived, even if the call then fails. A replica must queue it by `deadline`."""
        request, sent = attempt.request, 0
        self._attempts[request.id] = attempt
        call = self._call("generate", request, self._address, pieces=footprint(request))
        returned = asyncio.ensure_future(call)
        returned.add_done_callback(attempt.on_return)
        try:
            while not returned.done():
                await _wait(attempt.changed, _WAKE_SECONDS)
                if self._cut:
                    raise unavailable(
                        "The server stopped before the answer was whole (--graceful-termination-timeout)."
                    )
                # Serve does not tell a waiting call that no replica will come, so a new call has to find that out.
                if not (attempt.queued or returned.done()):
                    await self.status.ask()
                    if not attempt.queued:
                        self.status.raise_if_waiting_is_useless(deadline)
                if attempt.ever_queued:
                    new, sent = attempt.outputs[sent:], len(attempt.outputs)
                    yield new
                    if new:
                        await self._pause(returned)
        finally:
            del self._attempts[request.id]
            if not returned.done():
                cancel(call)
                returned.cancel()
        if not returned.exception():
            for fields in returned.result()[len(attempt.outputs) :]:
                attempt.hear(Output(*fields))
        if attempt.outputs[sent:]:
            yield attempt.outputs[sent:]
        returned.result()

    async def _pause(self, returned: asyncio.Future[relay.Returned]) -> None:
        """Waits between two writes of one stream, unless the call returns first."""
        seconds = max(_WRITE_INTERVAL_SECONDS, self._pausing / _WRITES_PER_SECOND)
        self._pausing += 1
        try:
            await asyncio.wait([returned], timeout=seconds)
        finally:
            self._pausing -= 1

    def _call(self, method: str, *args: Any, **kwargs: Any) -> DeploymentResponse:
        """Makes the call outside the HTTP request's context.

        Calls inside it share one id, and a custom router would lose all but one of them.
        """
        return self._own_context.copy().run(getattr(self._scheduler, method).remote, *args, model=self.name, **kwargs)

    def _deliver(self, request_id: str, event: relay.Update) -> None:
        if isinstance(event, Output):
            self.status.heard_token()
        if attempt := self._attempts.get(request_id):
            attempt.hear(event)


def _losses_after(attempt: _Attempt, losses: int, cause: BaseException) -> int:
    """Returns how many lost replicas now count against a request. Raises if it must not be tried again."""
    if isinstance(cause, RequestError):
        raise cause
    if isinstance(cause, DeploymentUnavailableError):
        raise unavailable(FAILED_TO_START)
    if isinstance(cause, OtherModel) or (attempt.queued and not attempt.running):
        return losses
    losses = 1 if len(attempt.outputs) >= FORGIVING_TOKENS else losses + 1
    if isinstance(cause, ConnectionError):
        logger.warning("%s", cause)
    elif attempt.on_trial:
        message = f"This request made the model fail: {losses} replicas were lost, the last while it ran alone."
        raise ApiError(500, message, code="request_kills_replicas", retry=False)
    if losses >= MAX_LOSSES:
        raise unavailable(f"This request lost its model replica {losses} times.", retry=False)
    return losses


async def _wait(event: asyncio.Event, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
        event.clear()

"""`ModelStatus` asks the model's replicas whether one is up, and what its limits are."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentResponse

from deployments.ingress.errors import unavailable
from deployments.settings import Settings
from engine.types import Limits

FAILED_TO_START = "The model failed to start, or has been removed. The server's log has the cause."

_REPLICAS_ASKED, _ASK_SECONDS = 3, 1.0
_RETRY_SECONDS = 0.2
_IN_FLIGHT_SECONDS = 0.5
_FRESH_SECONDS = 1.0
_REFRESH_SECONDS = 30.0


class ModelStatus:
    """`ask_replica` calls `Replica.limits`. Only `limits` and `ask` wake a model that is scaled to zero."""

    def __init__(self, ask_replica: Callable[..., DeploymentResponse], settings: Settings) -> None:
        self._ask_replica = ask_replica
        self._patience, self._may_sleep = settings.replica_wait_timeout, settings.min_replicas == 0
        self._limits: Limits | None = None
        self._limits_time: float | None = None  # None while they are in doubt
        self._last_token_time = -math.inf
        self._asking: asyncio.Task[Limits | None] | None = None
        self._failed_to_start = False
        self.stranded = False  # whether all the replicas have another model

    @property
    def in_doubt(self) -> bool:
        return self._limits_time is None

    def heard_token(self) -> None:
        self._last_token_time = time.monotonic()

    def doubt_limits(self) -> None:
        """Limits depend on a replica's free memory, so the replacement for a lost replica may have different ones."""
        self._limits_time = None

    async def probe(self) -> Limits | None:
        if self._may_sleep and not self._failed_to_start:
            return self._limits
        # In a burst the probe waits behind other calls. A token produced after it was sent also proves health.
        asking, proof_from = asyncio.create_task(self._ask_some(ping=True)), time.monotonic() + _IN_FLIGHT_SECONDS
        try:
            while not (await asyncio.wait([asking], timeout=0.1))[0]:
                if self._last_token_time > proof_from:
                    return self._limits
        finally:
            asking.cancel()
        if limits := asking.result():
            return limits
        raise unavailable(
            FAILED_TO_START
            if self._failed_to_start
            else "No model replica can answer now. It may be loading or restarting."
        )

    async def limits(self) -> Limits:
        """Known limits are given without a round trip, unless the model may have gone to sleep since."""
        if self._limits and self._limits_time is not None:
            age = time.monotonic() - self._limits_time
            if age < _FRESH_SECONDS or not self._may_sleep:
                if age > _REFRESH_SECONDS:
                    self._question()
                return self._limits
        deadline = self.deadline()
        while not (limits := await self.ask()):
            self.raise_if_waiting_is_useless(deadline)
        return limits

    async def ask(self) -> Limits | None:
        return await asyncio.shield(self._question())

    def deadline(self) -> float:
        """Returns the time at which a wait for a replica ends, if it starts now."""
        return time.monotonic() + self._patience

    def raise_if_waiting_is_useless(self, deadline: float) -> None:
        if self._failed_to_start:
            raise unavailable(FAILED_TO_START)
        if self.stranded:
            raise unavailable("An update has changed the model since this request arrived. Send it again.")
        if time.monotonic() > deadline:
            raise unavailable(f"No model replica was ready within {self._patience:g} seconds (--replica-wait-timeout).")

    def _question(self) -> asyncio.Task[Limits | None]:
        """All waiting requests share one call to the replicas."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask_some(ping=False))
        return self._asking

    async def _ask_some(self, ping: bool) -> Limits | None:
        """Asks one more replica each second, since one may be frozen. Returns None if none answers."""
        calls = []
        try:
            for _ in range(_REPLICAS_ASKED):
                calls.append(asyncio.create_task(self._ask_one(ping)))
                answered, _ = await asyncio.wait(calls, timeout=_ASK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                if answered:
                    return answered.pop().result()
            # If the model had failed to start, Serve would have refused at once.
            self._limits_time, self._failed_to_start = None, False
            return None
        finally:
            for call in calls:
                call.cancel()

    async def _ask_one(self, ping: bool) -> Limits | None:
        while True:
            call = self._ask_replica(ping=ping)
            try:
                limits = await call
            except DeploymentUnavailableError:
                self._limits_time, self._failed_to_start = None, True
                return None
            except (RayError, RayServeException):
                await asyncio.sleep(_RETRY_SECONDS)
            except asyncio.CancelledError:
                cancel(call)
                raise
            else:
                self._limits, self._limits_time, self._failed_to_start = limits, time.monotonic(), False
                return limits


def cancel(call: DeploymentResponse) -> None:
    with suppress(RayError, RayServeException):  # cancelling re-raises any error from routing the call
        call.cancel()

"""`EngineCore`: the step loop. The server, `engine.local`, the tests and `gpu-check` all run this one."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import DetokenizerLike
from engine.scheduling.waiting import Work
from engine.types import AdapterLoad, Output, Request, StepPlan, StepResult

# While a decode step runs, the next plan is sent this long before the step should end. It is not sent sooner, because a
# request that arrives after it was sent has to wait for one more step.
_LEAD_SECONDS = 0.005
_STEPS_TIMED = 4


class PendingStep(Protocol):
    def result(self) -> StepResult: ...


class Executor(Protocol):
    """Runs plans on the shards, which may be threads, processes or Ray actors."""

    def submit(self, plan: StepPlan) -> PendingStep:
        """Queue a plan and return at once. Plans run in order."""


class FinishedStep(NamedTuple):
    plan: StepPlan
    outputs: list[tuple[str, Output]]  # with their request ids
    seconds: float  # since the step before it ended, or since it was sent if that was later
    vision_seconds: float
    skipped: bool  # whether it was planned ahead for sequences that had all ended


class EngineCore:
    """Keeps up to two steps in flight, so that the shards compute one while the other's tokens are read.

    Call `step` if the executor's results block, or iterate over `steps` if they are asyncio futures.
    """

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.scheduler, self._executor = scheduler, executor
        self._in_flight: deque[tuple[StepPlan, Any]] = deque()
        self._started = 0.0  # when the oldest step in flight started
        self._decode_seconds: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._wake = asyncio.Event()

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight) or self.scheduler.has_work

    def add(self, request: Request, detokenizer: DetokenizerLike) -> Work:
        self._wake.set()
        return self.scheduler.add(request, detokenizer)

    def cancel(self, request_id: str) -> None:
        self._wake.set()
        self.scheduler.cancel(request_id)

    def place_adapters(self) -> list[AdapterLoad]:
        """As `Scheduler.place_adapters`. The caller has the shards read them, so that no step waits for a file."""
        if self.scheduler.adapters.held:
            self._wake.set()
        return self.scheduler.place_adapters()

    def adapter_loaded(self, load: AdapterLoad) -> None:
        self._wake.set()
        self.scheduler.adapter_loaded(load)

    def step(self, plan_ahead: bool = True) -> FinishedStep:
        """Send whatever can be planned, and wait for the oldest step."""
        try:
            self._send_first()
            if plan_ahead:
                self._send_ahead()
            return self._finish()
        except BaseException:  # such as Ctrl-C, after which the prefix cache could list pages that were never written
            self._in_flight.clear()
            self.scheduler.abandon_steps()
            raise

    async def steps(self) -> AsyncIterator[FinishedStep]:
        """Run for ever, and yield each step as it ends."""
        while True:
            self._wake.clear()
            if self.has_work:
                self._send_first()
                oldest = self._in_flight[0][1]
                if (early := self._seconds_until_next_plan()) <= 0:
                    self._send_ahead()
                if oldest.done():
                    yield self._finish()
                    continue
                oldest.add_done_callback(self._on_done)
            with suppress(TimeoutError):
                async with asyncio.timeout(early if self._in_flight and early > 0 else None):
                    await self._wake.wait()

    def _on_done(self, _: object) -> None:
        self._wake.set()

    def _seconds_until_next_plan(self) -> float:
        plan = self._in_flight[0][0]
        if len(self._in_flight) > 1 or not plan.only_decodes or self.scheduler.may_admit:
            return 0.0
        return self._started + min(self._decode_seconds, default=0.0) - _LEAD_SECONDS - time.perf_counter()

    def _send_first(self) -> None:
        if not self._in_flight:
            self._started, plan = time.perf_counter(), self.scheduler.plan()
            self._in_flight.append((plan, self._executor.submit(plan)))

    def _send_ahead(self) -> None:
        if plan := self.scheduler.plan_ahead():
            self._in_flight.append((plan, self._executor.submit(plan)))

    def _finish(self) -> FinishedStep:
        plan, pending = self._in_flight.popleft()
        result: StepResult = pending.result()
        started, self._started = self._started, time.perf_counter()
        seconds, skipped = self._started - started, 0 < plan.num_pending == len(plan.chunks) and not result.token_ids
        if plan.only_decodes and not skipped:
            self._decode_seconds.append(seconds)
        return FinishedStep(plan, self.scheduler.finish_step(result), seconds, result.vision_seconds, skipped)

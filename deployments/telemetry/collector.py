"""The `Metrics` deployment, which sums what every replica counts, and a replica's means of reporting to it.

Ray's own metrics are exported node by node, under a `ray_` prefix, and go when their process does. So they can give
neither TGI's names nor sums that stay right while replicas come and go. No request waits for this deployment.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.telemetry.metrics import Report, Sums, Tally

_REPORTS_PER_SECOND = 100  # this limit is for all the replicas of a deployment together
_QUIET_PERIODS = 4  # a replica with no news stays silent for this many periods
_SCRAPE_SECONDS = 5


class Metrics:
    def __init__(self) -> None:
        self._sums = Sums()

    async def add(self, report: Report) -> None:
        self._sums.add(report)

    async def render(self) -> bytes:
        return self._sums.render()


class Reporter:
    """Sends `tally`'s increments and the gauges, once a second unless the deployment is very large."""

    def __init__(self, metrics: DeploymentHandle, tally: Tally, gauges: Callable[[], dict[str, float]]) -> None:
        self._metrics, self._tally, self._gauges = metrics, tally, gauges
        self._sent: tuple[float, dict[str, float]] = 0, {}
        self._own_context = contextvars.copy_context()
        self._loop = asyncio.create_task(self._run())

    async def scrape(self) -> bytes | None:
        """Returns the whole application's metrics, with this replica's up to date, or None if they are unavailable."""
        with suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(_SCRAPE_SECONDS):
                # Ray cancels the calls made in the context of a request whose client leaves.
                await asyncio.shield(asyncio.create_task(self._report(), context=self._own_context.copy()))
                return await self._metrics.render.remote()
        return None

    async def close(self) -> None:
        self._loop.cancel()
        self._gauges = dict
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._report()

    @property
    def _period(self) -> float:
        return max(1, serve.get_replica_context().world_size / _REPORTS_PER_SECOND)

    async def _run(self) -> None:
        while True:
            await self._report()
            await asyncio.sleep(self._period)

    async def _report(self) -> None:
        increments, gauges, quiet = self._tally.take(), self._gauges(), _QUIET_PERIODS * self._period
        if increments or gauges != self._sent[1] or time.monotonic() - self._sent[0] >= quiet:
            self._sent = time.monotonic(), gauges
            sender = serve.get_replica_context().replica_id.unique_id
            with suppress(RayError, RayServeException):  # if the collector died, its sums are lost anyway
                await self._metrics.add.remote(Report(sender, increments, gauges, 2.5 * quiet))

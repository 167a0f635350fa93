"""The `Metrics` deployment, which sums what every replica counts, and a replica's means of reporting to it.

Ray's own metrics are exported node by node, under a `ray_` prefix, and go when their process does. So they can give
neither TGI's names nor sums that stay right while replicas come and go. No request waits for this deployment.
"""

import asyncio
import contextvars
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.cluster.handover import Member, View
from deployments.telemetry.metrics import Report, Sums, Tally

_REPORTS_PER_SECOND = 100  # this limit is for all the replicas of a deployment together
_QUIET_PERIODS = 4  # a replica with no news stays silent for this many periods
_SCRAPE_SECONDS = 5
_FRESH_SECONDS = 0.5
_ASK_SECONDS = 2  # for Serve's controller or this deployment, either of which may be restarting


class Metrics:
    def __init__(self) -> None:
        self._sums = Sums()
        self._asking: asyncio.Task[dict[str, Any]] | None = None
        self._asked = -math.inf

    async def add(self, report: Report) -> None:
        self._sums.add(report)

    async def view(self) -> View:
        return View.of((await self._application())["deployments"], self._sums.members())

    async def render(self) -> bytes:
        with suppress(TimeoutError, RayError):
            async with asyncio.timeout(_ASK_SECONDS):
                failed = (await self._application())["status"] == "DEPLOY_FAILED"
            self._sums.add(Report("controller", {}, {"qwen2vl_update_failed": failed}, math.inf))
        return self._sums.render()

    async def _application(self) -> dict[str, Any]:
        """All callers share one question, since the controller's answer lists every replica."""
        if not self._asking or (self._asking.done() and time.monotonic() - self._asked > _FRESH_SECONDS):
            self._asking, self._asked = asyncio.create_task(_application()), time.monotonic()
        return await asyncio.shield(self._asking)


async def may_be_updating() -> bool:
    """Whether replicas of an earlier config may be serving. An ordinary start thus never waits for `Metrics`."""
    try:
        deployments = (await _application())["deployments"]
    except RayError:
        return True
    return not deployments or View.of(deployments, {}).others_serve(model="")


async def look(metrics: DeploymentHandle) -> View:
    """The application's ingresses and model replicas, once Serve's controller and `Metrics` can both answer."""
    while True:
        with suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(_ASK_SECONDS):
                return await metrics.view.remote()
        await asyncio.sleep(1)


async def _application() -> dict[str, Any]:
    """`serve.status` would not name the replicas."""
    details = await asyncio.to_thread(lambda: _get_global_client().get_serve_details())  # type: ignore[union-attr]
    return details["applications"][serve.get_replica_context().app_name]


class Reporter:
    """Sends `tally`'s increments, the gauges and `member`, once a second unless the deployment is very large."""

    def __init__(
        self,
        metrics: DeploymentHandle,
        tally: Tally,
        gauges: Callable[[], dict[str, float]],
        member: Callable[[], Member | None] = lambda: None,
    ) -> None:
        self._metrics, self._tally, self._gauges, self._member = metrics, tally, gauges, member
        self._sent: tuple[float, object] = 0, None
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
        increments, gauges, member = self._tally.take(), self._gauges(), self._member()
        quiet = _QUIET_PERIODS * self._period
        if increments or (gauges, member) != self._sent[1] or time.monotonic() - self._sent[0] >= quiet:
            self._sent = time.monotonic(), (gauges, member)
            sender = serve.get_replica_context().replica_id.unique_id
            with suppress(RayError, RayServeException):  # if the collector died, its sums are lost anyway
                await self._metrics.add.remote(Report(sender, increments, gauges, 2.5 * quiet, member))

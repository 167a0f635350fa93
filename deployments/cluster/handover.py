"""The order in which an update in place moves the traffic from one model to another.

An ingress prepares requests for one model only, and Serve replaces ingresses and model replicas independently. It stops
an old process as soon as a new one has started. So the new ones put off the end of their own start:

1. A new ingress starts once a replica of its model has loaded. Serve then stops sending requests to the old ingresses.
2. That replica starts once the old ingresses have handed all their requests to old replicas. Serve then drains those.

If the new model never loads, neither step happens, and the old ingresses and replicas go on serving.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 1.5  # longer than the proxies take to hear of a change, and an ingress to report its requests
_LOG_SECONDS = 30


class Member(NamedTuple):
    """What an ingress or a loaded model replica reports about itself."""

    model: str
    unsent: int | None = None  # an ingress's requests that may still have to call a replica; None for a replica


class Process(NamedTuple):
    state: str  # Serve's, such as STARTING, RUNNING or STOPPING
    version: str  # Serve's, which is comparable only within a deployment
    member: Member | None = None  # None until it has reported

    def has(self, model: str) -> bool:
        return self.member is not None and self.member.model == model


class View(NamedTuple):
    ingresses: list[Process]
    replicas: list[Process]
    updating: bool  # whether some model replicas are, or may be, of an earlier config

    @classmethod
    def of(cls, deployments: Mapping[str, Any], members: Mapping[str, Member]) -> "View":
        """`deployments` is from Serve's details of the application."""
        if not {"Ingress", "Scheduler"} <= deployments.keys():
            # Serve lists none while it builds a config, or after that has failed. All that report are taken to serve.
            known = [(Process("RUNNING", "", member), member.unsent is None) for member in members.values()]
            return cls([p for p, replica in known if not replica], [p for p, replica in known if replica], True)
        ingresses, replicas = (
            [Process(r["state"], r["version"], members.get(r["replica_id"])) for r in deployments[name]["replicas"]]
            for name in ("Ingress", "Scheduler")
        )
        # The status alone is not enough, since autoscaling overwrites it.
        unfinished = deployments["Scheduler"]["status"] in ("UPDATING", "DEPLOY_FAILED")
        return cls(ingresses, replicas, unfinished or len({replica.version for replica in replicas}) > 1)

    def others_serve(self, model: str) -> bool:
        return self.updating and any(r.state == "RUNNING" and not r.has(model) for r in self.replicas)


def ingress_waits(view: View, model: str) -> bool:
    loaded = any(r.has(model) and r.state in ("STARTING", "RUNNING") for r in view.replicas)
    return view.others_serve(model) and not loaded


def replica_waits(view: View, model: str) -> bool:
    def needs_old_replicas(ingress: Process) -> bool:
        if ingress.state == "STARTING" or ingress.has(model):
            return False
        return ingress.state != "STOPPING" or bool(ingress.member and ingress.member.unsent)

    return view.others_serve(model) and any(map(needs_old_replicas, view.ingresses))


async def wait_as_ingress(look: Callable[[], Awaitable[View]], model: str) -> None:
    message = "This ingress takes no requests until a replica of its model has loaded. The old version is serving."
    await _wait_while(lambda view: ingress_waits(view, model), look, message)


async def wait_as_replica(look: Callable[[], Awaitable[View]], model: str) -> None:
    message = "The new model has loaded, and takes over once Serve has replaced the old ingresses."
    if (await look()).others_serve(model):
        await _wait_while(lambda view: replica_waits(view, model), look, message, _SETTLE_SECONDS)


async def _wait_while(
    waits: Callable[[View], bool], look: Callable[[], Awaitable[View]], message: str, settle: float = 0
) -> None:
    """Returns once `waits` has been false for `settle` seconds."""
    logged = clear_since = time.monotonic()
    while True:
        waiting, now = waits(await look()), time.monotonic()
        if waiting:
            clear_since = now
        elif now - clear_since >= settle:
            return
        if now - logged >= _LOG_SECONDS:
            logged = now
            logger.info(message)
        await asyncio.sleep(_POLL_SECONDS)

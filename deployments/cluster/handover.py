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
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_SETTLE_SECONDS = 2  # longer than the proxies take to hear of a change, and an ingress to report its requests
_STRAGGLER_SECONDS = 10  # every new request is held meanwhile, so one slow upload must not be waited for
_LOG_SECONDS = 30
_LIVE = ("STARTING", "RUNNING")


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

    def others(self, model: str) -> list[Process]:
        """The ingresses that are not known to have this model."""
        return [ingress for ingress in self.ingresses if not ingress.has(model)]

    def others_serve(self, model: str) -> bool:
        return self.updating and any(r.state == "RUNNING" and not r.has(model) for r in self.replicas)


def ingress_waits(view: View, model: str) -> bool:
    """If no old ingress is left, a new one that says why it cannot answer is better than none."""
    loaded = any(r.has(model) and r.state in _LIVE for r in view.replicas)
    return view.others_serve(model) and not loaded and any(i.state == "RUNNING" for i in view.ingresses)


def old_ingresses_take_requests(view: View, model: str) -> bool:
    return view.others_serve(model) and any(i.state not in ("STARTING", "STOPPING") for i in view.others(model))


def stragglers(view: View, model: str) -> int:
    """The requests in old ingresses that still need an old replica."""
    return view.others_serve(model) and sum(i.member.unsent or 0 for i in view.others(model) if i.member)


def is_stranded(view: View, model: str) -> bool:
    """Whether every replica, running or starting, is known to have another model. Waiting for one is then useless."""
    live = [replica for replica in view.replicas if replica.state != "STOPPING"]
    return bool(live) and all(replica.member and not replica.has(model) for replica in live)


async def wait_as_ingress(look: Callable[[], Awaitable[View]], model: str) -> None:
    message = "This ingress takes no requests until a replica of its model has loaded. The old version is serving."
    async for view, _ in _views(look, message):
        if not ingress_waits(view, model):
            return


async def wait_as_replica(look: Callable[[], Awaitable[View]], model: str) -> None:
    """A queue in the old ingresses is waited for as long as it shrinks."""
    message = "The new model has loaded, and takes over once Serve has replaced the old ingresses."
    changed, before = time.monotonic(), 0
    async for view, now in _views(look, message):
        left = stragglers(view, model)
        if left != before or old_ingresses_take_requests(view, model):
            changed, before = now, left
        elif now - changed >= (_STRAGGLER_SECONDS if left else _SETTLE_SECONDS):
            return


async def _views(look: Callable[[], Awaitable[View]], message: str) -> AsyncIterator[tuple[View, float]]:
    logged = time.monotonic()
    while True:
        yield await look(), (now := time.monotonic())
        if now - logged >= _LOG_SECONDS:
            logged = now
            logger.info(message)
        await asyncio.sleep(_POLL_SECONDS)

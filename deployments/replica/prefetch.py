"""`Prefetcher` gets a request's image features from the pool of encoders before the request is scheduled.

The scheduler knows nothing of the pool. When it plans to encode an image whose features are here, they travel in place
of the pixels. The shards encode any other image themselves, so nothing that happens to the pool can lose a request.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from deployments.budget import Budget
from deployments.telemetry.metrics import Tally
from engine.types import ENCODER_PASS_TOKENS, Features, Image, Request, StepPlan

logger = logging.getLogger(__name__)

_NO_PIXELS = np.empty((0, 0, 3), np.uint8)


class Encoders(Protocol):
    up: bool

    async def encode(self, images: list[Image]) -> list[Features] | None: ...


@dataclass(eq=False)
class _Fetch:
    """One call to the pool. Requests with the same images share it."""

    keys: list[str]
    features: asyncio.Task[dict[str, Features]]
    users: int = 0


class Prefetcher:
    def __init__(self, encoders: Encoders, max_tokens: int, calls_per_request: int, tally: Tally) -> None:
        self.room = Budget(max_tokens)
        self._encoders, self._calls_per_request, self._tally = encoders, calls_per_request, tally
        self._fetches: dict[str, _Fetch] = {}  # by image key
        self._priorities: Counter[int] = Counter()  # of the requests that hold room

    def wanted(self, request: Request, missing: Collection[str]) -> list[Image]:
        """The images to fetch, out of those that the caches lack. The shards encode any that exceed the room.

        Encoders have no adapters. A request that runs alone is suspected of killing processes, so it is kept from them.
        """
        if request.adapter or request.alone or not self._encoders.up:
            return []
        images = {span.image.key: span.image for span in request.spans if span.image.key in missing}
        return next(_batches(list(images.values()), self.room.size), [])

    async def fetch(self, images: list[Image], priority: int, held: ExitStack) -> None:
        """Returns once each image's features have arrived or never will. They are kept until `held` is closed."""
        started = time.monotonic()
        with ExitStack() as claim:
            granted = claim.enter_context(self.room.claim(sum(image.num_tokens for image in images), (priority,)))
            # Requests of a lower priority keep their room until they run, which may be never on a busy replica.
            if not granted.done() and any(other > priority for other in +self._priorities):
                return
            await granted
            held.push(claim.pop_all())
        self._priorities.update([priority])
        held.callback(self._forget_priority, priority)
        at_once = asyncio.Semaphore(self._calls_per_request)  # so that a long video lets other pictures in between
        for batch in _batches([image for image in images if image.key not in self._fetches], ENCODER_PASS_TOKENS):
            fetch = _Fetch([image.key for image in batch], asyncio.create_task(self._encode(batch, at_once)))
            self._fetches |= dict.fromkeys(fetch.keys, fetch)
        fetches = {self._fetches[image.key] for image in images}
        await asyncio.wait([held.enter_context(self._using(fetch)) for fetch in fetches])
        self._tally.add("qwen2vl_encoder_wait_seconds", time.monotonic() - started)

    def attach(self, plan: StepPlan) -> None:
        """Put the features that have arrived into the plan."""
        for index, image in enumerate(plan.encode_images):
            fetch = self._fetches.get(image.key)
            if fetch and fetch.features.done() and (features := fetch.features.result().get(image.key)) is not None:
                plan.encode_images[index] = replace(image, pixels=_NO_PIXELS, features=features)
            else:
                self._tally.add("qwen2vl_encoder_fallbacks_total")

    async def _encode(self, images: list[Image], at_once: asyncio.Semaphore) -> dict[str, Features]:
        async with at_once:
            features = await self._encoders.encode(images)
        return dict(zip((image.key for image in images), features, strict=True)) if features else {}

    @contextmanager
    def _using(self, fetch: _Fetch) -> Iterator[asyncio.Task[dict[str, Features]]]:
        fetch.users += 1
        try:
            yield fetch.features
        finally:
            fetch.users -= 1
            if not fetch.users:
                fetch.features.cancel()
                for key in fetch.keys:
                    del self._fetches[key]

    def _forget_priority(self, priority: int) -> None:
        self._priorities -= Counter([priority])


def _batches(images: list[Image], most_tokens: int) -> Iterator[list[Image]]:
    """Cut the images into runs of up to so many tokens. A larger image is a run of its own."""
    batch: list[Image] = []
    tokens = 0
    for image in images:
        if batch and tokens + image.num_tokens > most_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(image)
        tokens += image.num_tokens
    if batch:
        yield batch

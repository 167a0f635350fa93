"""`Encoder`: one copy of the vision encoder, serving calls. It needs no Ray, so the tests run it in their process."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor

from deployments.replica.replica import OtherModel
from deployments.telemetry.metrics import Tally
from engine.types import Features, Image


class Encoder:
    """It runs one pass at a time, in order of arrival, and keeps the latest features in the host's memory."""

    def __init__(
        self, model: str, run_pass: Callable[[list[Image]], list[Features]], thread: Executor, cache_tokens: int
    ) -> None:
        self.model, self.tally = model, Tally()
        self.running_pass: int | None = None  # a number that differs from pass to pass
        self._run_pass, self._thread, self._cache = run_pass, thread, _FeatureCache(cache_tokens)
        self._turn = asyncio.Lock()
        self._calls = 0

    async def encode(self, images: list[Image], *, model: str) -> list[Features]:
        """A call that is cancelled before its turn costs nothing."""
        self.require(model)
        self._calls += 1
        try:
            found, new = self._cache.find(images), []
            if len(found) < len(images):
                async with self._turn:
                    found |= self._cache.find(images)  # an earlier call may have had the same images
                    if new := [image for image in images if image.key not in found]:
                        found |= await self._encode(new)
        finally:
            self._calls -= 1
        self.tally.add("qwen2vl_encoder_images_total", len(new), "encoded")
        self.tally.add("qwen2vl_encoder_images_total", len(images) - len(new), "cached")
        return [found[image.key] for image in images]

    def require(self, model: str) -> None:
        if model != self.model:
            raise OtherModel

    def gauges(self) -> dict[str, float]:
        return {"qwen2vl_encoder_replicas": 1, "qwen2vl_encoder_calls_open": self._calls}

    async def _encode(self, images: list[Image]) -> dict[str, Features]:
        features, seconds = await asyncio.get_running_loop().run_in_executor(self._thread, self._timed_pass, images)
        self.tally.add("qwen2vl_vision_seconds", seconds)
        made = {image.key: rows for image, rows in zip(images, features, strict=True)}
        self._cache.add(made)
        return made

    def _timed_pass(self, images: list[Image]) -> tuple[list[Features], float]:
        self.running_pass = started = time.perf_counter_ns()
        try:
            return self._run_pass(images), (time.perf_counter_ns() - started) / 1e9
        finally:
            self.running_pass = None


class _FeatureCache:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._tokens = capacity, 0
        self._features: OrderedDict[str, Features] = OrderedDict()  # by image key, least recently used first

    def find(self, images: list[Image]) -> dict[str, Features]:
        found = {image.key: self._features[image.key] for image in images if image.key in self._features}
        for key in found:
            self._features.move_to_end(key)
        return found

    def add(self, made: dict[str, Features]) -> None:
        for key, rows in made.items():
            if len(rows) <= self._capacity:  # a larger one would evict all the others
                self._features[key] = rows
                self._tokens += len(rows)
        while self._tokens > self._capacity:
            self._tokens -= len(self._features.popitem(last=False)[1])

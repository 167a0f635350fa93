"""The real server around a model that sleeps for as long as a GPU is assumed to compute.

Import this only once the variables of `loopback_environment` are set.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from ray import serve

from deployments import app
from deployments.encoder.deployment import EncoderDeployment
from deployments.replica import shard_group
from deployments.replica.deployment import ReplicaDeployment
from deployments.replica.shard import Shard
from deployments.settings import Settings
from engine.tokenizer import Tokenizer
from engine.types import LENGTH, REQUEST_INDEX, SAMPLES, Features, Image, StepPlan, StepResult
from scripts.bench.streaming import SIGN
from scripts.simulate_autoscaling.fleet import PREFILL_SECONDS, SECONDS_PER_REQUEST, STEP_SECONDS, VISION_SECONDS

_APPLICATION = "sleeping"
FEATURE_SIZE = 3584  # the 7B's, in 16 bits, whatever the stand-in's own


class _QueuedStep(NamedTuple):
    ends: float
    outcome: StepResult

    def result(self) -> StepResult:
        time.sleep(max(0.0, self.ends - time.perf_counter()))
        return self.outcome


class SleepingDevice:
    """Like a GPU, it runs steps one after another while the host goes on to read the next plan."""

    def __init__(self, token_id: int) -> None:
        self._token_id, self._busy_until = token_id, 0.0
        self._request_ids: dict[int, str] = {}

    def launch(self, plan: StepPlan) -> _QueuedStep:
        self._request_ids |= {new.request_index: new.request_id for new in plan.admitted}
        for image in plan.encode_images:
            (image.pixels if image.features is None else image.features).copy()  # as into pinned memory
        vision = VISION_SECONDS * sum(image.num_tokens for image in plan.encode_images if image.features is None)
        lengths, seconds = plan.chunks[:, LENGTH], vision
        if len(lengths):
            seconds += STEP_SECONDS + SECONDS_PER_REQUEST * len(lengths) + PREFILL_SECONDS * lengths[lengths > 1].sum()
        self._busy_until = max(self._busy_until, time.perf_counter()) + seconds
        sampling = plan.chunks[plan.chunks[:, SAMPLES] > 0, REQUEST_INDEX].tolist()
        tokens: dict[str, list[int | None]] = {self._request_ids[index]: [self._token_id] for index in sampling}
        return _QueuedStep(self._busy_until, StepResult(tokens, {}, {}, vision))


class SleepingShard(Shard):
    def run(self) -> None:
        [token_id] = Tokenizer(self._config.checkpoint.metadata_folder()).encode(SIGN.decode())
        self._runner.launch, self._runner.synchronous = SleepingDevice(token_id).launch, False  # type: ignore[method-assign, assignment]
        super().run()


class SleepingReplica(ReplicaDeployment):
    async def __init__(self, *args: Any) -> None:  # type: ignore[misc]
        with patch.object(shard_group, "Shard", SleepingShard):
            await super().__init__(*args)


class SleepingEncoder(EncoderDeployment):
    def _load(self, *_: Any) -> Any:
        def encode(images: list[Image]) -> list[Features]:
            time.sleep(VISION_SECONDS * sum(image.num_tokens for image in images))
            return [np.ones((image.num_tokens, FEATURE_SIZE), np.int16) for image in images]

        return SimpleNamespace(encode=encode, progress=SimpleNamespace(finished=lambda: 0))


@contextmanager
def sleeping_application(settings: Settings) -> Iterator[None]:
    """Serve must have been started."""
    with patch.multiple(app, ReplicaDeployment=SleepingReplica, EncoderDeployment=SleepingEncoder):
        serve.run(app.bind(settings, app.engine_config(settings, gpus=0), start_attempts=1), name=_APPLICATION)
    yield
    serve.delete(_APPLICATION)

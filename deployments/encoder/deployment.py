"""The Serve deployment named "Encoder": it loads an `Encoder`, reports its metrics, and ends itself on a fault."""

import asyncio
import gc
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import psutil
import ray
from ray.serve.config import AutoscalingConfig
from ray.serve.handle import DeploymentHandle

from deployments.encoder.encoder import Encoder
from deployments.replica import watchdog
from deployments.replica.remote_encoder import encoder_name
from deployments.settings import Settings
from deployments.telemetry.collector import Reporter
from deployments.telemetry.logs import configure_logging
from engine.config import EngineConfig
from engine.types import Features, Image

if TYPE_CHECKING:
    from engine.runtime.encoder import EncoderRunner

logger = logging.getLogger(__name__)


class EncoderDeployment:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, config: EngineConfig, metrics: DeploymentHandle
    ) -> None:
        configure_logging(settings.json_output)
        thread = ThreadPoolExecutor(1)  # torch's thread pool and its current GPU belong to the thread that calls it
        self._runner = runner = await asyncio.get_running_loop().run_in_executor(thread, self._load, settings, config)
        self._encoder = Encoder(encoder_name(config), runner.encode, thread, config.max_cached_image_tokens)
        self._watching = asyncio.create_task(self._watch(settings.stuck_after(config)))
        self._reporter = Reporter(metrics, self._encoder.tally, self._encoder.gauges)
        gc.freeze()  # a full collection would otherwise walk all of torch, in the middle of a pass

    def _load(self, settings: Settings, config: EngineConfig) -> "EncoderRunner":
        import torch  # here, so that the processes which only name this class stay small

        from engine.runtime.device import use_gpu
        from engine.runtime.encoder import EncoderRunner

        torch.set_num_threads(_threads(settings, config))
        return EncoderRunner(config, use_gpu() if config.device == "cuda" else torch.device("cpu"))

    async def encode(self, images: list[Image], *, model: str, pieces: object) -> list[Features]:
        """`pieces` is for the router."""
        self._encoder.require(model)
        try:
            return await self._encoder.encode(images, model=model)
        except Exception:
            _end()
            raise

    async def ping(self, *, model: str) -> bool:
        return model == self._encoder.model

    async def check_health(self) -> None:
        """Serve replaces an encoder that is too frozen to return from this. Every other fault ends the process."""

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"model": self._encoder.model}

    async def _watch(self, step_timeout: float) -> None:
        async def progress() -> list[int]:
            return [self._runner.progress.finished()]

        try:
            await watchdog.watch(progress, lambda: self._encoder.running_pass, step_timeout)
        except Exception:
            _end()

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):
            await self._reporter.close()


def encoder_autoscaling(settings: Settings) -> AutoscalingConfig:
    """An encoder runs one call at a time, so the mean number of open calls is its busy share plus its queue."""
    fewest, most = settings.encoder_replicas
    return AutoscalingConfig(
        min_replicas=fewest,
        max_replicas=most,
        target_ongoing_requests=1,
        metrics_interval_s=2,
        look_back_period_s=10,
        upscale_delay_s=0,
        upscaling_factor=0.3,  # the count swells with the queue while encoders load, and a full step overshoots
        downscale_delay_s=300 if settings.scale_down_delay is None else settings.scale_down_delay,
    )


def _threads(settings: Settings, config: EngineConfig) -> int:
    """Without --cpus-per-shard, an equal share of this host's cores, as if all shards and encoders were on it."""
    processes = config.num_shard * settings.replicas[1] + settings.encoder_replicas[1]
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(1, int(settings.cpus_per_shard or cores / processes))


def _end() -> None:
    """After an error a GPU may be unusable. Ending the process fails its calls at once, and has another started."""
    logger.exception("The encoder failed, and will be replaced.")
    ray.kill(ray.get_runtime_context().current_actor)

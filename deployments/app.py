"""The Serve application: an ingress in front of a scheduler and its shards."""

import logging
import os
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from deployments.ingress import Ingress
from deployments.logs import configure_logging
from deployments.scheduler import Scheduler
from deployments.settings import Settings, check_serve_args, load_settings, to_engine_config
from engine.config import EngineConfig
from engine.parallel.plan import plan_shards

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 20
_SMALL_CPU = 0.1  # reservations are fractions, so that shards and replicas may outnumber cores


def build(args: dict[str, Any]) -> Application:
    """What `import_path` names in a Serve config. `args` holds the settings; the environment overrides them."""
    configure_logging()
    check_serve_args(args)
    settings = load_settings({}, os.environ, args)
    gpus = visible_gpus()
    config = engine_config(settings, gpus)
    if config.device == "cuda" and config.num_shard > gpus:
        logger.warning("The model waits until the cluster has %d free GPUs. One node has %d.", config.num_shard, gpus)
    return bind(settings, config)


def bind(settings: Settings, config: EngineConfig) -> Application:
    shared: dict[str, Any] = {
        # Serve would queue what exceeds this, without bound. The ingress answers 429 well before it.
        "max_ongoing_requests": settings.max_concurrent_requests + 1024,
        "ray_actor_options": {"num_cpus": _SMALL_CPU},
        "max_constructor_retry_count": 1,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "graceful_shutdown_wait_loop_s": 0.5,
    }
    scheduler = serve.deployment(
        Scheduler,
        placement_group_bundles=bundles(settings, config),
        placement_group_strategy="PACK",
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
        **shared,
    )
    ingress = serve.deployment(serve.ingress()(Ingress), **shared)
    return ingress.bind(settings, config, scheduler.bind(config, settings.cpus_per_shard))


def bundles(settings: Settings, config: EngineConfig) -> list[dict[str, float]]:
    """What one model replica reserves: the scheduler's bundle, then one for each shard."""
    shard = {"CPU": settings.cpus_per_shard or min(_SMALL_CPU, round(0.5 / config.num_shard, 3))}
    if config.device == "cuda":
        shard["GPU"] = 1
    return [{"CPU": _SMALL_CPU}, *(dict(shard) for _ in range(config.num_shard))]


def reserved_cpus(settings: Settings, config: EngineConfig) -> float:
    return _SMALL_CPU + sum(bundle["CPU"] for bundle in bundles(settings, config))  # the ingress and one replica


def engine_config(settings: Settings, gpus: int) -> EngineConfig:
    """Fill in what depends on the hardware, and refuse what the checkpoint's config rules out."""
    on_gpus = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    config = to_engine_config(settings, "cuda" if on_gpus else "cpu", settings.num_shard or 1)
    spec = config.read_spec()
    if on_gpus and not settings.num_shard:
        config = replace(config, num_shard=min(max(gpus, 1), spec.text.num_heads))
    plan_shards(spec, config.num_shard)
    if settings.device == "auto" and not gpus:
        logger.info("No GPU that torch can use was found, so the model runs on the CPU.")
    return config


def visible_gpus() -> int:
    """The GPUs of this machine or, once connected to Ray, of the cluster's largest node."""
    import torch  # here, so that the processes which only import this module stay small

    if torch.version.cuda is None:
        return 0
    if ray.is_initialized():  # Ray may hide the GPUs from the task that builds the application
        return int(max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]))
    return torch.cuda.device_count()

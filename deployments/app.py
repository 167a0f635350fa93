"""The Serve application: an ingress in front of a scheduler and its shards."""

import logging
import os
import runpy
from collections.abc import Callable
from dataclasses import replace
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve import Application, Deployment
from ray.serve.config import AutoscalingConfig

from deployments.cluster.policy import autoscaling_config
from deployments.cluster.previous import initial_replicas, previous_counts
from deployments.encoder.deployment import EncoderDeployment, encoder_autoscaling
from deployments.ingress.adapters.registry import prepare_store
from deployments.ingress.deployment import Ingress
from deployments.replica.deployment import ReplicaDeployment
from deployments.replica.watchdog import silence_limit
from deployments.settings.definition import Settings, to_engine_config
from deployments.settings.sources import check_serve_args, read_launch
from deployments.telemetry.collector import Metrics
from deployments.telemetry.logs import configure_logging
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.parallel.plan import plan_shards

logger = logging.getLogger(__name__)

_HEAD_NODE = "node:__internal_head__"


def build(args: dict[str, Any]) -> Application:
    """What `import_path` names in a Serve config. `args` holds the settings; the environment overrides them."""
    check_serve_args(args)
    settings, notices, _ = read_launch({}, os.environ, args)
    configure_logging(settings.json_output)
    for notice in notices:
        logger.warning("%s", notice)
    settings = prepare_store(settings)
    gpus = 0 if settings.device == "cpu" else visible_gpus()
    config = engine_config(settings, gpus)
    if config.device == "cuda" and config.num_shard > gpus:
        logger.warning("The model waits until the cluster has %d free GPUs. One node has %d.", config.num_shard, gpus)
    return bind(settings, config)


def bind(settings: Settings, config: EngineConfig, start_attempts: int = 3) -> Application:
    """Serve gives up on a deployment that has never started after `start_attempts`."""

    def deployment(code: type, **options: Any) -> Deployment:
        shared: dict[str, Any] = {
            # Serve would queue what exceeds this, without bound. The ingress answers 429 well before it.
            "max_ongoing_requests": settings.requests_per_ingress
            * max(settings.max_best_of, settings.max_client_batch_size)
            + 1024,
            "max_constructor_retry_count": start_attempts,
            "graceful_shutdown_timeout_s": settings.graceful_termination_timeout,
            "graceful_shutdown_wait_loop_s": 0.5,
            "logging_config": serve_logging(settings),
        }
        return serve.deployment(code, **shared | options)

    # On the head node, which is never scaled away, and where it keeps no other node up.
    metrics = deployment(Metrics, ray_actor_options={"num_cpus": 0, "resources": {_HEAD_NODE: 0.001}}).bind()
    reserved, previous = bundles(settings, config), previous_counts(settings.previous_server_url)
    initial = initial_replicas(previous.replicas, settings.replicas)
    health = {
        "health_check_period_s": 2,
        "health_check_timeout_s": silence_limit(settings.stuck_after(config)) / 3,  # Serve waits for three in a row
    }
    encoders = None
    if settings.disaggregated_encoder:
        encoders = deployment(
            EncoderDeployment,
            name="Encoder",
            ray_actor_options={"num_cpus": _encoder_cpus(settings), "num_gpus": int(config.device == "cuda")},
            request_router_config=_prefix_router(by_hash=settings.replicas[1] > 1),
            **health,
            **_scaling(settings.encoder_replicas, lambda: encoder_autoscaling(settings)),
        ).bind(settings, config, metrics)
    scheduler = deployment(
        ReplicaDeployment,
        name="Scheduler",
        ray_actor_options={"num_cpus": reserved[0]["CPU"]},
        placement_group_bundles=reserved,
        placement_group_strategy="PACK",
        request_router_config=_router_config(settings),
        **health,
        **_scaling(settings.replicas, lambda: autoscaling_config(settings, initial)),
    )
    ingress = deployment(
        serve.ingress()(Ingress),
        ray_actor_options={"num_cpus": cpu_share(settings.ingress_replicas[1])},
        **_scaling(settings.ingress_replicas, lambda: _ingress_autoscaling(settings, previous.ingresses)),
    )
    return ingress.bind(settings, config, scheduler.bind(settings, config, metrics, encoders), metrics, _create_api)


def _create_api(*args: Any) -> FastAPI:
    from deployments.api.routes import create_api  # slow to import, and only an ingress needs it

    return create_api(*args)


def serve_logging(settings: Settings) -> dict[str, Any]:
    return {"enable_access_log": False, "encoding": "JSON" if settings.json_output else "TEXT"}


def _scaling(replicas: tuple[int, int], autoscaling: Callable[[], AutoscalingConfig]) -> dict[str, Any]:
    fewest, most = replicas
    return {"num_replicas": most} if fewest == most else {"autoscaling_config": autoscaling()}


def _ingress_autoscaling(settings: Settings, previous: int) -> AutoscalingConfig:
    fewest, most = settings.ingress_replicas
    return AutoscalingConfig(
        min_replicas=fewest,
        max_replicas=most,
        initial_replicas=initial_replicas(previous, settings.ingress_replicas),
        target_ongoing_requests=min(64, settings.requests_per_ingress / 2),
        upscale_delay_s=0,
        downscale_delay_s=300 if settings.scale_down_delay is None else settings.scale_down_delay,
    )


def _router_config(settings: Settings) -> dict[str, Any]:
    return {} if settings.request_router == "ray" else _prefix_router(by_hash=settings.ingress_replicas[1] > 1)


def _prefix_router(by_hash: bool) -> dict[str, Any]:
    return {
        "request_router_class": "deployments.cluster.router:PrefixRouter",
        "request_router_kwargs": {"by_hash": by_hash},
        "request_routing_stats_period_s": 2,
    }


def bundles(settings: Settings, config: EngineConfig) -> list[dict[str, float]]:
    """What one model replica reserves: the scheduler's bundle, then one for each shard."""
    share = cpu_share((config.num_shard + 1) * settings.replicas[1])
    shard = {"CPU": settings.cpus_per_shard or share}
    if config.device == "cuda":
        shard["GPU"] = 1
    return [{"CPU": share}, *(dict(shard) for _ in range(config.num_shard))]


def reserved_cpus(settings: Settings, config: EngineConfig) -> float:
    """With the most replicas of each kind."""
    ingresses, replica = settings.ingress_replicas[1], sum(bundle["CPU"] for bundle in bundles(settings, config))
    encoders = settings.encoder_replicas[1] * _encoder_cpus(settings) if settings.disaggregated_encoder else 0
    return ingresses * cpu_share(ingresses) + settings.replicas[1] * replica + encoders


def _encoder_cpus(settings: Settings) -> float:
    return settings.cpus_per_shard or cpu_share(settings.encoder_replicas[1])


def cpu_share(processes: int) -> float:
    """Reservations are fractions of half a CPU, so that shards and replicas may outnumber cores."""
    return min(0.1, max(0.001, 500 // processes / 1000))


def engine_config(settings: Settings, gpus: int) -> EngineConfig:
    """Fill in what depends on the hardware and on the Hub, and refuse what the checkpoint's config rules out."""
    on_gpus = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    config = to_engine_config(settings, "cuda" if on_gpus else "cpu", settings.num_shard or 1).pinned()
    spec = config.read_spec()
    if settings.disaggregated_encoder and config.language_model_only:
        raise SetupError("--disaggregated-encoder has nothing to do on a server that takes no images or videos.")
    if on_gpus and not settings.num_shard:
        each = (gpus - settings.encoder_replicas[1]) // settings.replicas[1]
        config = replace(config, num_shard=min(max(each, 1), spec.text.num_heads))
    plan_shards(spec, config.num_shard)
    if settings.device == "auto" and not gpus:
        logger.info("No GPU that torch can use was found, so the model runs on the CPU.")
    return config


def visible_gpus() -> int:
    """The GPUs of this machine or, once connected to Ray, of the cluster's largest node."""
    # Importing torch takes seconds, so whether it was built for CUDA is read from its one small file.
    folder = Path(cast(str, cast(ModuleSpec, find_spec("torch")).origin)).parent
    if runpy.run_path(str(folder / "version.py"))["cuda"] is None:
        return 0
    if ray.is_initialized():  # Ray may hide the GPUs from the task that builds the application
        return int(max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]))
    import torch

    return torch.cuda.device_count()

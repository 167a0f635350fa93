"""Running a job on the Ray cluster that this process is connected to."""

import logging

import ray

from deployments.app import bundles, cpu_share, engine_config
from deployments.batch.job import Arrivals, Job
from deployments.batch.pipeline import through_workers
from deployments.batch.replicas import start_replicas
from deployments.settings import Settings
from engine.config import EngineConfig

logger = logging.getLogger(__name__)


def for_hardware(settings: Settings, gpus: int) -> tuple[Settings, EngineConfig]:
    """A batch gains more from another replica than from another shard, so each GPU gets its own by default."""
    shards = settings.num_shard or 1
    config = engine_config(settings.model_copy(update={"num_shard": shards}), gpus)
    replicas = settings.max_replicas or max(1, settings.min_replicas, gpus // shards if config.device == "cuda" else 0)
    workers = settings.max_ingress_replicas or max(settings.min_ingress_replicas, replicas)
    changes = {
        "device": config.device,
        **dict.fromkeys(("min_replicas", "max_replicas"), replicas),
        **dict.fromkeys(("min_ingress_replicas", "max_ingress_replicas"), workers),
        "max_batch_size": settings.batch_size,
        "max_concurrent_requests": None,  # the job sends no more than it can hold
        "api_key": None,
    }
    return settings.model_copy(update=changes), config


def cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def run_on_cluster(job: Job, settings: Settings, config: EngineConfig) -> None:
    replicas, workers = settings.replicas[1], settings.ingress_replicas[1]
    logger.info(
        "%d of %d rows are left. Starting %d model replica(s) of %d shard(s), and %d worker(s).",
        *(job.rows_left, job.progress.total, replicas, config.num_shard, workers),
    )
    if job.task.prompt is not None and "max_cached_pixel_bytes" not in settings.model_fields_set:
        settings = settings.model_copy(update={"max_cached_pixel_bytes": 0})  # no page comes twice
    with start_replicas(settings, config, bundles(settings, config)) as started:
        # The workers start while the model loads.
        arrivals = Arrivals(through_workers(job.rows(), settings, config, job.task, started.actors, cpu_share(workers)))
        started.wait_for_the_first()
        job.write(arrivals)

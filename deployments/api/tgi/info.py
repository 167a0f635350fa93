"""`GET /info`."""

import re
from importlib.metadata import version

from deployments.api.tgi.replies import Info
from deployments.ingress.service import Service

VERSION = version("qwen2vl-serve")


async def describe(service: Service) -> Info:
    """A model that is scaled to zero stays asleep. If it has never run, the lengths are the most that it may take."""
    settings, limits = service.settings, await service.probe()
    total = limits.max_total_tokens if limits else settings.max_total_tokens or service.spec.text.trained_length
    return {
        "model_id": settings.model_id,
        "model_sha": settings.revision if re.fullmatch("[0-9a-f]{40}", settings.revision or "") else None,
        "model_pipeline_tag": "image-text-to-text",
        "max_concurrent_requests": settings.max_open_requests,
        "max_best_of": settings.max_best_of,
        "max_stop_sequences": settings.max_stop_sequences,
        "max_input_tokens": limits.max_input_tokens if limits else settings.max_input_tokens or total - 1,
        "max_total_tokens": total,
        "validation_workers": settings.min_ingress_replicas,
        "max_client_batch_size": settings.max_client_batch_size,
        "router": "qwen2vl-serve",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
    }

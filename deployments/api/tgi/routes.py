"""TGI's routes."""

import re
from typing import Annotated

from fastapi import Body, Response

from deployments.api.http.routing import Accepted, Authorized, api_router, streams
from deployments.api.http.shapes import VERSION
from deployments.api.tgi.generate import answer_generate
from deployments.api.tgi.replies import GenerateResponse, Info, StreamResponse, TgiError
from deployments.api.tgi.request import CompatGenerateRequest, GenerateRequest

_EXAMPLES = [{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 16}}]

router = api_router("TGI", TgiError)


@router.post("/generate", response_model=GenerateResponse)
async def generate(body: Annotated[GenerateRequest, Body(examples=_EXAMPLES)], exchange: Accepted) -> Response:
    """Continue a text."""
    return await answer_generate(exchange, body, stream=False)


@router.post("/generate_stream", response_class=Response, responses=streams(StreamResponse))
async def generate_stream(body: Annotated[GenerateRequest, Body(examples=_EXAMPLES)], exchange: Accepted) -> Response:
    """Continue a text, token by token."""
    return await answer_generate(exchange, body, stream=True)


@router.post("/", response_model=list[GenerateResponse], responses=streams(StreamResponse))
async def compat_generate(
    body: Annotated[CompatGenerateRequest, Body(examples=_EXAMPLES)], exchange: Accepted
) -> Response:
    """The same as /generate with its reply in a list, or as /generate_stream."""
    return await answer_generate(exchange, body, body.stream, in_a_list=True)


@router.get("/info")
async def info(service: Authorized) -> Info:
    """The model and the server's limits. This wakes no model. Until one has run, the lengths are upper bounds."""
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

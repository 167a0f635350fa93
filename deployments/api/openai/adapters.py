"""vLLM's routes that load and unload LoRA adapters while the server runs."""

from typing import Annotated

from fastapi import Body, Response
from fastapi.responses import PlainTextResponse

from deployments.api.http.body import ApiObject
from deployments.api.http.model_names import names_the_base
from deployments.api.http.routing import Accepted, api_router
from deployments.api.openai.errors import OpenAiError
from deployments.ingress.adapters.runtime import RuntimeAdapters
from deployments.ingress.errors import ApiError
from deployments.ingress.exchange import Exchange
from engine.errors import RequestError

router = api_router("vLLM", OpenAiError)


class UnloadAdapterRequest(ApiObject):
    lora_name: str
    """The name that requests give as `model`."""


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str
    """A folder under --allowed-lora-path, or a Hub id with an optional @REVISION."""
    load_inplace: bool = False
    """Whether to replace an adapter that already has this name."""


_LOAD = Body(examples=[{"lora_name": "receipts", "lora_path": "/adapters/receipts"}])
_UNLOAD = Body(examples=[{"lora_name": "receipts"}])


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_lora_adapter(body: Annotated[LoadAdapterRequest, _LOAD], exchange: Accepted) -> Response:
    """Check and copy an adapter. Once this has returned, any request may name it."""
    await _adapters(exchange, body).load(body.lora_name, body.lora_path, body.load_inplace)
    exchange.record.status = 200
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_lora_adapter(body: Annotated[UnloadAdapterRequest, _UNLOAD], exchange: Accepted) -> Response:
    """Take an adapter's name away. The requests that are open keep the adapter."""
    await _adapters(exchange, body).unload(body.lora_name)
    exchange.record.status = 200
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _adapters(exchange: Exchange, body: UnloadAdapterRequest) -> RuntimeAdapters:
    if not (adapters := exchange.service.adapters):
        raise ApiError(404, "Adapters load and unload while serving only with --allow-runtime-lora-updating.")
    if names_the_base(body.lora_name, exchange.service.settings):
        raise RequestError(f"The name {body.lora_name!r:.100} stands for the base model.", "lora_name")
    exchange.record.enter("fetch")
    return adapters

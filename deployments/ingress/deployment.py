"""The ingress deployment: the HTTP API, with the scheduler deployment as its model."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable
from functools import partial

import ray
from fastapi import FastAPI
from ray._common.utils import get_system_memory  # it knows a container's limit
from ray.serve.handle import DeploymentHandle

from deployments.cluster.handover import Member, is_stranded, wait_as_ingress
from deployments.ingress.remote_model import RemoteModel
from deployments.ingress.service import Service
from deployments.settings import Settings
from deployments.telemetry.collector import Reporter, look, may_be_updating
from deployments.telemetry.logs import configure_logging
from deployments.telemetry.metrics import Tally
from deployments.telemetry.requests import RequestObserver
from engine.config import EngineConfig
from engine.tokenizer import Tokenizer

_CUTTING_SECONDS = 1
_WATCH_SECONDS = 1

# The API is handed in, so that nothing in this package knows a wire format. It is also given a way to read the metrics.
CreateApi = Callable[[Service, Callable[[], Awaitable[bytes | None]]], FastAPI]


class Ingress:
    _reporter = _tracer = None

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        config: EngineConfig,
        scheduler: DeploymentHandle,
        metrics: DeploymentHandle,
        create_api: CreateApi,
    ) -> None:
        configure_logging(settings.json_output)
        settings = settings.model_copy(update={"device": config.device, "revision": config.revision})  # as resolved
        spec, tokenizer = config.read_spec(), Tokenizer.from_config(config)
        self._model = model = RemoteModel(scheduler, settings, config)
        await model.listen(ray.util.get_node_ip_address())
        if settings.otlp_endpoint:
            from deployments.telemetry.tracing import Tracer  # slow to import

            self._tracer = Tracer(settings.otlp_endpoint, settings.otlp_service_name)
        tally = Tally()
        self._observer = observer = RequestObserver(tally, self._tracer)
        self._service = Service(settings, spec, tokenizer, model, observer, get_system_memory())
        if await may_be_updating():
            await wait_as_ingress(partial(look, metrics), model.name)
        self._watching = asyncio.create_task(self._notice_if_stranded(metrics))
        self._reporter = Reporter(metrics, tally, self._gauges, self._member)
        self._api = create_api(self._service, self._reporter.scrape)
        # A full collection holds up every stream. So it is spared all that was imported, and is made rarer, as Serve
        # does in its proxy.
        gc.freeze()
        gc.set_threshold(10_000)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    def _gauges(self) -> dict[str, float]:
        waiting = self._service.admission.waiting
        return {"qwen2vl_ingress_replicas": 1, "qwen2vl_requests_open": self._observer.open, "tgi_queue_size": waiting}

    def _member(self) -> Member:
        # A retrieval request sends its prompts a few at a time.
        sent = 0 if self._service.spec.pooling else self._model.sent_for_good
        return Member(self._model.name, self._observer.open - sent)

    async def _notice_if_stranded(self, metrics: DeploymentHandle) -> None:
        """An update, or the undoing of one, can leave this ingress with requests that no replica will ever take."""
        status = self._model.status
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            waits = bool(self._observer.open) and status.in_doubt
            status.stranded = waits and is_stranded(await look(metrics), self._model.name)

    async def drain(self, seconds: float) -> bool:
        """Refuse new requests, and give the open ones this long. True if all of them ended."""
        self._service.stopping = True
        if await self._empties_within(seconds):
            return True
        self._model.cut()
        return await self._empties_within(_CUTTING_SECONDS)

    async def _empties_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._observer.open and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return not self._observer.open

    async def __del__(self) -> None:
        if self._reporter:
            await self._reporter.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

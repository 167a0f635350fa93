"""`Service`: what every request of an ingress shares, whatever its wire format."""

import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Protocol

from deployments.ingress.adapters.runtime import RuntimeAdapters
from deployments.ingress.admission import Admission
from deployments.ingress.errors import ApiError, unavailable
from deployments.ingress.exchange import Exchange, noting_errors
from deployments.ingress.prepare import Preparer
from deployments.settings import Settings
from deployments.telemetry.record import Record
from deployments.telemetry.requests import RequestObserver
from engine.checkpoint.spec import ModelSpec
from engine.tokenizer import Tokenizer
from engine.types import Limits, Output, Request


class Model(Protocol):
    async def probe(self) -> Limits | None:
        """Raises a 503 unless the model can answer now, or is asleep. Then its limits may not be known yet."""

    async def limits(self) -> Limits:
        """Waits for the model, and wakes it if need be."""

    def generate(self, request: Request, stream: bool, record: Record) -> AsyncGenerator[list[Output], None]:
        """Outputs in batches. The first, which may be empty, means admitted. Closing this cancels the request."""


class Service:
    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        model: Model,
        observer: RequestObserver,
        host_memory: int = 0,
    ) -> None:
        self.settings, self.spec, self.tokenizer, self.model = settings, spec, tokenizer, model
        self.preparer = Preparer(spec, tokenizer, settings)
        self.adapters = RuntimeAdapters(settings, spec) if settings.allow_runtime_lora_updating else None
        self._observer = observer
        self.admission = Admission(settings, host_memory)
        self.stopping = False

    @asynccontextmanager
    async def accept(self, route: str, headers: Mapping[str, str]) -> AsyncIterator[Exchange]:
        async with AsyncExitStack() as held:
            record = held.enter_context(self._observer.observe(route, headers))
            held.enter_context(noting_errors(record))
            self.authorize(headers)
            self._refuse_if_stopping()
            held.enter_context(self.admission.slot())
            yield Exchange(self, record, held)

    async def probe(self) -> Limits | None:
        """As `Model.probe`."""
        self._refuse_if_stopping()
        return await self.model.probe()

    def _refuse_if_stopping(self) -> None:
        if self.stopping:
            raise unavailable("The server is stopping.")

    def authorize(self, headers: Mapping[str, str]) -> None:
        if key := self.settings.api_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            secret = key.get_secret_value().encode()
            if not any(each and hmac.compare_digest(each.strip().encode("latin-1"), secret) for each in given):
                message = "Send the server's key as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
                raise ApiError(401, message, code="invalid_api_key")

"""The ingress deployment: the HTTP API, with the scheduler deployment as its model."""

import asyncio
import time
from collections.abc import AsyncGenerator

import ray
from fastapi import FastAPI
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments import relay
from deployments.api.errors import ApiError, unavailable
from deployments.api.routes import create_api
from deployments.logs import configure_logging
from deployments.settings import Settings
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.inputs.tokenizer import Tokenizer
from engine.types import Limits, Output, Request

_LIMITS_FRESH_SECONDS = 1.0
# Each write costs Serve's proxy about a millisecond of CPU, so tokens that come faster than this share one.
# The first and the last token never wait.
_WRITE_INTERVAL_SECONDS = 0.05


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, config: EngineConfig, scheduler: DeploymentHandle
    ) -> None:
        configure_logging()
        model = RemoteModel(scheduler)
        await model.listen()
        self._api = create_api(settings, config.read_spec(), Tokenizer(config.checkpoint.metadata_folder()), model)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api


class _Inbox:
    """The outputs that have reached a request ahead of its call's return."""

    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self.changed = asyncio.Event()

    def on_return(self, returned: asyncio.Future[list[Output]]) -> None:
        if not returned.cancelled():
            returned.exception()  # marks it as seen: after a disconnect nobody reads it, and asyncio would log it
        self.changed.set()


class RemoteModel:
    """`deployments.api.routes.Model`, over a Serve handle."""

    def __init__(self, scheduler: DeploymentHandle) -> None:
        self._generate = scheduler.options(method_name="generate")
        self._get_limits = scheduler.options(method_name="limits")
        self._receiver = relay.Receiver(self._deliver)
        self._inboxes: dict[str, _Inbox] = {}
        self._recent: tuple[float, Limits] | None = None

    async def listen(self) -> None:
        self._address = await self._receiver.listen(ray.util.get_node_ip_address())

    async def limits(self, patience: float, fresh: bool = False) -> Limits:
        if not fresh and self._recent and time.monotonic() - self._recent[0] < _LIMITS_FRESH_SECONDS:
            return self._recent[1]
        self._recent = None
        call = self._get_limits.remote()
        try:
            # Not wait_for: in Python 3.11 it drops a cancellation that comes as the call ends, and the request of
            # a client that has left would then run on.
            async with asyncio.timeout(patience):
                limits = await call
        except (TimeoutError, RayError, RayServeException):
            raise unavailable("No model replica can answer now. It may be loading or restarting.") from None
        finally:
            call.cancel()
        self._recent = time.monotonic(), limits
        return limits

    async def generate(self, request: Request, stream: bool) -> AsyncGenerator[list[Output], None]:
        inbox = self._inboxes[request.id] = _Inbox()
        call = self._generate.remote(request, self._address if stream else None)
        returned = asyncio.ensure_future(call)
        returned.add_done_callback(inbox.on_return)
        sent = 0
        try:
            while True:
                await inbox.changed.wait()
                inbox.changed.clear()
                if returned.done():
                    break
                new, sent = inbox.outputs[sent:], len(inbox.outputs)
                yield new
                if new:
                    await asyncio.wait([returned], timeout=_WRITE_INTERVAL_SECONDS)
            try:
                outputs = returned.result()
            except (RayError, RayServeException) as error:
                raise _for_client(error) from None
            yield outputs[sent:]
        finally:
            del self._inboxes[request.id]
            if not returned.done():
                call.cancel()
                returned.cancel()

    def _deliver(self, request_id: str, index: int, output: Output | None) -> None:
        inbox = self._inboxes.get(request_id)
        if inbox and index == len(inbox.outputs):  # after a gap, the rest comes with the call's return
            inbox.outputs += [output] if output else []
            inbox.changed.set()


def _for_client(error: Exception) -> RequestError | ApiError:
    if isinstance(error, RayTaskError) and isinstance(error.cause, RequestError):
        return error.cause
    return unavailable("The model replica failed while it held this request. Send it again.")

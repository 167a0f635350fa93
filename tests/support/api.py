"""The real server on a loopback port, over an engine in this process. Only Serve's handle and the shards differ."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import uvicorn
from ray.exceptions import RayTaskError

from deployments.api.routes import create_api
from deployments.ingress.remote_model import RemoteModel
from deployments.ingress.service import Service
from deployments.replica.replica import Replica, model_name
from deployments.settings import Settings
from deployments.telemetry.metrics import Tally
from deployments.telemetry.requests import RequestObserver
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.local import Engine
from tests.support.http import wait_for


class LocalShards:
    """An engine's ranks, as the shards of a `Replica`."""

    def __init__(self, engine):
        self._engine, self._thread = engine, ThreadPoolExecutor(1)

    def step(self, plan):
        return asyncio.get_running_loop().run_in_executor(self._thread, lambda: self._engine.ranks.step(plan))

    async def read_adapter(self, load):
        await asyncio.to_thread(self._engine.ranks.read_adapter, load)

    async def ping(self):
        pass


class LocalModel(RemoteModel):
    """The ingress's own `RemoteModel`, whose calls go straight to a `Replica`. Tokens come back over the real relay."""

    def __init__(self, engine):
        self.engine, self.requests = engine, []  # every request that reached it
        config, self._stepping = EngineConfig("local"), None
        self._replica = Replica("local", model_name(config), engine.scheduler, engine.tokenizer, LocalShards(engine), 0)
        handle = SimpleNamespace(generate=_remote(self._generate), limits=_remote(self._replica.limits))
        super().__init__(handle, Settings(), config)

    async def _generate(self, request, *args, **kwargs):
        self.requests.append(request)
        call = asyncio.create_task(self._replica.generate(request, *args, **kwargs))
        if not self._stepping or self._stepping.done():  # started late, since several servers may share the engine
            self._stepping = asyncio.create_task(self._replica.run())
        try:
            # A step that raises would end a real replica. Here it fails the open calls with its own error.
            done, _ = await asyncio.wait([call, self._stepping], return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except RequestError as error:
            raise RayTaskError("generate", "", error) from None
        finally:
            call.cancel()


def _remote(method):
    """A method as it is on Serve's handle: `remote` starts a call, which can be awaited or cancelled."""
    return SimpleNamespace(remote=lambda *args, **kwargs: asyncio.create_task(method(*args, **kwargs)))


@dataclass
class Api:
    url: str
    engine: Engine
    service: Service

    @property
    def last_request(self):
        return self.service.model.requests[-1]

    def assert_nothing_is_held(self):
        admission = self.service.admission
        wait_for(lambda: not self.engine.scheduler.has_work, 10, every=0.01)
        wait_for(lambda: admission.bytes_held == admission.open == admission.waiting == 0, 10, every=0.01)
        assert all(budget.free == budget.size for budget in (admission.places, admission.pixels))
        assert self.engine.scheduler.pool.num_free == self.engine.limits.num_pages


@contextmanager
def local_api(engine, model=None, **settings):
    """`model` may stand in for the engine's answers. Nothing else may use `engine` meanwhile."""

    async def scrape():
        return b""

    async def serve(listener):
        if isinstance(model, LocalModel):
            await model.listen("127.0.0.1")
        await server.serve([listener])

    model = model or LocalModel(engine)
    service = Service(Settings(**settings), engine.spec, engine.tokenizer, model, RequestObserver(Tally()))
    server = uvicorn.Server(uvicorn.Config(create_api(service, scrape), log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),), daemon=True)
        thread.start()
        wait_for(lambda: server.started, every=0.01)
        try:
            yield Api(f"http://127.0.0.1:{listener.getsockname()[1]}", engine, service)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()

"""The real API layer on a loopback port, over an engine in this process: all of a server but Ray, in a second."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from deployments.api.routes import create_api
from deployments.ingress.service import Service
from deployments.settings import Settings
from deployments.telemetry.metrics import Tally
from deployments.telemetry.requests import RequestObserver
from engine.core import EngineCore
from engine.local import Engine
from engine.output.detokenizer import TextStream
from tests.support.http import wait_for


class LocalModel:
    """`deployments.ingress.service.Model`, and the executor of its step loop."""

    def __init__(self, engine):
        self.engine, self.requests = engine, []  # every request that reached it
        self._core, self._thread = EngineCore(engine.scheduler, self), ThreadPoolExecutor(1)
        self._inboxes, self._stepping = {}, None

    async def probe(self):
        return self.engine.limits

    limits = probe

    def submit(self, plan):
        return asyncio.get_running_loop().run_in_executor(self._thread, lambda: self.engine.ranks.step(plan))

    async def generate(self, request, stream, record):
        rules = request.sampling
        self._core.add(request, TextStream(self.engine.tokenizer, rules.stop, rules.skip_special_tokens))
        self.requests.append(request)
        inbox = self._inboxes[request.id] = asyncio.Queue()
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        try:
            outputs = []
            yield outputs
            while not (outputs and outputs[-1].finish_reason):
                outputs = [await inbox.get()]
                if isinstance(outputs[0], Exception):
                    raise outputs[0]
                record.output_tokens += 1
                record.enter("generate")
                yield outputs
        finally:
            del self._inboxes[request.id]
            self._core.cancel(request.id)

    async def _step(self):
        try:
            async for step in self._core.steps():
                for request_id, output in step.outputs:
                    self._inboxes[request_id].put_nowait(output)
        except Exception as error:  # in a real server this would end the replica
            for inbox in self._inboxes.values():
                inbox.put_nowait(error)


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

    observer = RequestObserver(Tally())
    service = Service(Settings(**settings), engine.spec, engine.tokenizer, model or LocalModel(engine), observer)
    server = uvicorn.Server(
        uvicorn.Config(create_api(service, scrape), log_level="warning", loop="asyncio", lifespan="off")
    )
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started, every=0.01)
        try:
            yield Api(f"http://127.0.0.1:{listener.getsockname()[1]}", engine, service)
        finally:
            server.should_exit = server.force_exit = True
            thread.join()

"""`Worker`: Ray Data's CPU actor. It is an ingress without HTTP, which renders pages and sends them to the replicas."""

import asyncio
import gc
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any, cast

import pyarrow
import ray
from ray.serve.handle import DeploymentHandle

from deployments.batch.answers import Answerer, Task, Unavailable
from deployments.batch.pool import ReplicaPool
from deployments.batch.rows import Line, Page, Row
from deployments.ingress.remote_model import RemoteModel
from deployments.ingress.service import Service
from deployments.settings import Settings
from deployments.telemetry import requests
from deployments.telemetry.logs import configure_logging
from deployments.telemetry.metrics import Tally
from engine.config import EngineConfig
from engine.tokenizer import Tokenizer


class Worker:
    """Ray Data calls it on many threads, each with a small block of rows, and they all share one event loop.

    The replicas therefore batch continuously across blocks, and each answer is passed on when it ends.
    """

    def __init__(self, settings: Settings, config: EngineConfig, task: Task, replicas: Sequence[Any]) -> None:
        configure_logging(settings.json_output)
        requests.logger.setLevel(logging.WARNING)  # the output already has a line for each request
        self._loop, self._row = asyncio.new_event_loop(), Line if task.prompt is None else Page
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(settings, config, task, replicas), self._loop).result()
        gc.freeze()

    async def _start(self, settings: Settings, config: EngineConfig, task: Task, replicas: Sequence[Any]) -> None:
        pool = ReplicaPool(replicas)
        model = RemoteModel(cast(DeploymentHandle, pool), settings, config)
        await model.listen(ray.util.get_node_ip_address())
        spec, tokenizer = config.read_spec(), Tokenizer.from_config(config)
        self._answerer = Answerer(Service(settings, spec, tokenizer, model, requests.RequestObserver(Tally())), task)
        await pool.wait_for_one()  # a first download may take longer than a request would wait

    def __call__(self, block: pyarrow.Table) -> Iterator[pyarrow.Table]:
        answers = [self._answer(self._row(**fields)) for fields in block.to_pylist()]
        running = {asyncio.run_coroutine_threadsafe(answer, self._loop) for answer in answers}
        while running:
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            yield pyarrow.Table.from_pylist([each.result() for each in ended])

    async def _answer(self, row: Row) -> dict[str, Any]:
        try:
            return (await self._answerer.answer(row))._asdict() | {"problem": ""}
        except Unavailable as error:  # not raised, since Ray Data is told to carry on after a block that fails
            return {"line": "", "pages": 0, "problem": str(error)}

"""Passing rows through Ray Data's workers, and finding the rare row that ends a worker's process."""

import json
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow
import ray.data

from deployments.api.errors import error_response
from deployments.batch.answers import CHAT_URL, Answered, Task
from deployments.batch.inputs import custom_id_of
from deployments.batch.rows import Row, output_line, row_number
from deployments.batch.worker import Worker
from deployments.ingress.errors import ApiError
from deployments.settings import Settings
from engine.config import EngineConfig
from engine.errors import SetupError

logger = logging.getLogger(__name__)

_ROWS_PER_BLOCK = 8
# The driver keeps a record of each block of a dataset, so a large job is a series of datasets.
_ROWS_PER_ROUND = 16_384  # for each replica
_ROWS_AT_ONCE_AFTER_A_LOSS = (16, 1)


def through_workers(
    rows: Iterable[Row], settings: Settings, config: EngineConfig, task: Task, replicas: Sequence[Any], cpus: float
) -> Iterator[Answered]:
    """Each row's answer, in the order in which they end. `cpus` is what each worker reserves."""
    _configure()

    def run(some: list[Row], at_once: int, block_size: int) -> Iterator[Answered]:
        starts = range(0, len(some), block_size)
        blocks = [pyarrow.Table.from_pylist([row._asdict() for row in some[i : i + block_size]]) for i in starts]
        calls = math.ceil(at_once / block_size)
        dataset = ray.data.from_arrow(blocks).map_batches(
            Worker,
            fn_constructor_args=(settings, config, task, replicas),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(
                size=min(settings.ingress_replicas[1], len(blocks)),
                max_concurrent_calls_per_actor=calls,
                max_tasks_in_flight_per_actor=calls,
                enable_true_multi_threading=True,
            ),
            num_cpus=cpus,
            max_restarts=0,  # or Ray would try a row that crashes its worker for ever. The pool replaces the worker.
        )
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for result in pyarrow.table(block).to_pylist():
                if result["problem"]:
                    raise SetupError(f"{result['problem']} Run the job again to go on from here.")
                yield Answered(result["line"], result["pages"])

    # Twice what the replicas take, since a block's place is not free until its slowest row has ended.
    at_once = 2 * settings.requests_per_replica * settings.replicas_per_ingress
    left = iter(rows)
    while some := list(islice(left, _ROWS_PER_ROUND * settings.replicas[1])):
        yield from until_all_are_answered(some, run, at_once, task)


def until_all_are_answered(
    rows: list[Row], run: Callable[[list[Row], int, int], Iterable[Answered]], at_once: int, task: Task
) -> Iterator[Answered]:
    """A row that crashes a worker takes its neighbours with it. They run again, a few at a time and then alone."""
    left = {row.number: row for row in rows}

    def attempt(some: Iterable[Row], at_once: int, block_size: int = 1) -> Iterator[Answered]:
        for answered in run(list(some), at_once, block_size):
            if left.pop(row_number(json.loads(answered.line)), None):
                yield answered

    yield from attempt(rows, at_once, _ROWS_PER_BLOCK)
    for fewer in _ROWS_AT_ONCE_AFTER_A_LOSS:
        if left:
            logger.warning("%d row(s) were lost with their worker. They run again, %d at a time.", len(left), fewer)
            yield from attempt(left.values(), fewer)
    for row in list(left.values()):  # Ray Data may have sent it to a worker that was already dead
        yield from attempt([row], 1)
    error = ApiError(500, "This row ended its worker's process each time, also when it ran alone.", code="worker_lost")
    body = json.loads(bytes(error_response(error, CHAT_URL).body))
    for row in left.values():
        yield Answered(output_line(row.number, custom_id_of(row, task.source), error.status, body), 0)


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.target_max_block_size = 1  # in bytes, so that each answer leaves its worker at once
    context.max_errored_blocks = -1
    context.execution_no_progress_timeout_s = -1  # the replicas' watchdogs judge that
    context.enable_progress_bars = context.print_on_execution_start = False
    # Its advice is for other kinds of job, and it prints a traceback for each lost block. Both stay in its log file.
    logging.getLogger("ray.data").propagate = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no other spelling yet

"""How a server tells the program that started it what has happened, so that nobody has to parse its log.

`cli/server_process.py` names a file in a variable, and the server's processes append events to it as lines of JSON.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple, TypeVar

VARIABLE = "QWEN2VL_STATUS_FILE"


class Serving(NamedTuple):
    """All of the first replicas are up."""


class ShardStarted(NamedTuple):
    rank: int
    kernels: str
    graph_sizes: list[int]
    kernel_fell_back: bool
    graph_fell_back: bool


class BatchFinished(NamedTuple):
    rows: int  # in this run
    seconds: float  # since the model was ready


Kind = TypeVar("Kind", Serving, ShardStarted, BatchFinished)


def report(event: Serving | ShardStarted | BatchFinished) -> None:
    if path := os.environ.get(VARIABLE):
        with open(path, "a") as file:
            file.write(json.dumps([type(event).__name__, *event]) + "\n")


def reported(path: Path, kind: type[Kind]) -> list[Kind]:
    lines = map(json.loads, path.read_text().split("\n")[:-1])  # the last may be half written
    return [kind(*fields) for name, *fields in lines if name == kind.__name__]

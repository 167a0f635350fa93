"""Begins the slow parts of a first start, the download and the compiling, while Ray or torch is still starting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from engine.config import EngineConfig
from engine.disk_cache import cache_folder
from engine.kernels.native.compiler import THIS_PROCESSOR, compiled

T = TypeVar("T")


def start_download(config: EngineConfig) -> Future[list[Path]]:
    return in_background(config.checkpoint.weight_files)


def start_compiling(config: EngineConfig) -> None:
    """A shard waits for this to end. If it fails, the shard tries for itself, and reports the cause."""
    if config.may_use_native_kernels:
        in_background(lambda: compiled(THIS_PROCESSOR, cache_folder(), Path.stat))


def in_background(work: Callable[[], T]) -> Future[T]:
    """An executor's thread would keep an interrupted process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future

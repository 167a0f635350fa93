"""Running a part in a process of its own. A bad memory access ruins a CUDA context, and must not stop the others."""

import logging
import multiprocessing
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
import transformers

from deployments.verify.judge import Row

_MOST_SECONDS = 420

# Forks of this server need not import torch and transformers again. It has not touched CUDA, which no fork survives.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["scripts.gpu_check.checks", "scripts.gpu_check.benchmark"])


def run_apart(name: str, part: Callable[[], list[Row]]) -> list[Row]:
    started, (results, theirs) = time.monotonic(), _processes.Pipe(duplex=False)
    process = _processes.Process(target=_run, args=(name, part, theirs))
    process.start()
    theirs.close()
    try:
        rows = results.recv() if results.poll(_MOST_SECONDS) else [Row(name, "FAIL", f"it took over {_MOST_SECONDS} s")]
    except EOFError:
        rows = [Row(name, "FAIL", "its process crashed")]
    process.kill()
    process.join()
    print(f"{time.monotonic() - started:4.0f} s  {name}: {', '.join(sorted({row.result for row in rows}))}", flush=True)
    return rows


def _run(name: str, part: Callable[[], list[Row]], results: Connection) -> None:
    logging.basicConfig(level=logging.WARNING, format=f"  {name}: %(message)s")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(2)  # several parts run at once
    try:
        results.send(part())
    except Exception as error:
        traceback.print_exc()
        results.send([Row(name, "FAIL", f"{type(error).__name__}: {error}".splitlines()[0])])

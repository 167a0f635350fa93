"""Running a part in a process of its own. A bad memory access ruins a CUDA context, and must not stop the others."""

import logging
import multiprocessing
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
import transformers

from deployments.cli.verify.judge import Row

_GRACE_SECONDS = 30

# A fork server saves importing torch and transformers again. It never touches CUDA, which does not survive a fork.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["scripts.gpu_check.checks", "scripts.gpu_check.benchmark"])


def run_apart(name: str, part: Callable[[], list[Row]], seconds: float) -> list[Row]:
    started, (results, theirs) = time.monotonic(), _processes.Pipe(duplex=False)
    process = _processes.Process(target=_run, args=(name, part, seconds, theirs))
    process.start()
    theirs.close()
    try:
        rows = results.recv() if results.poll(seconds + _GRACE_SECONDS) else [Row(name, "FAIL", "its process froze")]
    except EOFError:
        rows = [Row(name, "FAIL", "its process crashed")]
    process.kill()
    process.join()
    outcomes = sorted({f"FAIL: {row.note}" if row.result == "FAIL" else row.result for row in rows})
    print(f"{time.monotonic() - started:4.0f} s  {name}: {', '.join(outcomes)}", flush=True)
    return rows


def _run(name: str, part: Callable[[], list[Row]], seconds: float, results: Connection) -> None:
    def end(rows: list[Row]) -> None:
        for rank in multiprocessing.active_children():  # or they would keep their memory, and perhaps the card busy
            rank.kill()
        sys.stdout.flush()
        results.send(rows)

    timer = threading.Timer(seconds, end, [[Row(name, "FAIL", f"it took over {seconds:g} s")]])
    timer.daemon = True
    timer.start()
    logging.basicConfig(level=logging.WARNING, format=f"  {name}: %(message)s")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(2)  # several parts run at once
    try:
        end(part())
    except Exception as error:
        traceback.print_exc()
        end([Row(name, "FAIL", f"{type(error).__name__}: {error}".splitlines()[0])])

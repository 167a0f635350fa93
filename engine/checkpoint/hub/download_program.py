"""Downloads files into the Hub's cache, as a process of its own. `download` starts it and reads its events.

The arguments are a repository, a commit and the names of files. It ends when its standard input closes.
"""

import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil
from huggingface_hub import constants, get_session, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from engine.checkpoint.hub.retries import asked_to_wait, explain, is_busy


def _tell(**event: Any) -> None:
    os.write(sys.stdout.fileno(), f"{json.dumps(event)}\n".encode())  # one write, since several threads report


class _Heartbeat(tqdm):
    """Xet holds much of a file in memory before it writes, so the disk alone would show a slow download as stalled."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})

    def update(self, n: float | None = 1) -> None:
        _tell(received=n)


def _report_if_busy(response: Any) -> None:
    """The Hub's client tries some calls again by itself, and its waiting must not be taken for a stall."""
    if is_busy(response.status_code):
        _tell(status=response.status_code, retry_after=asked_to_wait(response))


def _stop() -> NoReturn:
    try:
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink(missing_ok=True)
        _tell(error="The download was stopped.", kind="refused", retry_after=0)
    finally:
        os._exit(1)


def _stop_with_the_parent() -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    _stop()


def main(repo: str, commit: str, *names: str) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: _stop())
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    constants.DOWNLOAD_CHUNK_SIZE = 2**18  # a slow link would need minutes for each of the usual 10 MiB
    get_session().event_hooks["response"].append(_report_if_busy)
    _tell(received=0)
    fetch = partial(hf_hub_download, repo, revision=commit, tqdm_class=_Heartbeat)
    with ThreadPoolExecutor(8) as threads:  # a file that fails does not stop the others
        outcomes = [threads.submit(fetch, name) for name in names]
    if failures := [explain(error, repo, commit) for outcome in outcomes if (error := outcome.exception())]:
        worst = max(failures, key=lambda failure: (failure.kind == "refused", failure.retry_after))
        _tell(error=str(worst)[:1000], kind=worst.kind, retry_after=worst.retry_after)
    else:
        _tell(done=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

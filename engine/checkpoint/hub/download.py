"""Downloads that always end. The Hub's client runs in a child process, since a stalled Xet transfer can only be killed.

Several processes, also on other machines, may download to one cache. The Hub's client locks each file, writes it under
a name of its own that ends in `.incomplete`, and renames it when it is whole.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from huggingface_hub import constants

from engine.checkpoint.hub.retries import HubError, Retries
from engine.checkpoint.progress import ProgressLog

logger = logging.getLogger(__name__)

_TIMEOUTS_IN_A_STALL = 6  # the Hub's client resumes a plain download five times by itself, which keeps what it has
_STARTING_SECONDS = 60  # for the child's imports, on a busy machine
_ABANDONED_SECONDS = 300
_POLL_SECONDS = 0.25

Event = dict[str, Any]


class Download:
    def __init__(self, repo: str, snapshot: Path, sizes: Mapping[str, int], retries: Retries) -> None:
        """`sizes` has the files to put in the folder `snapshot`, whose name is its commit."""
        self._repo, self._snapshot, self._sizes, self._retries = repo, snapshot, sizes, retries
        self._blobs = snapshot.parents[1] / "blobs"
        self._without_xet = False
        self._progress = ProgressLog()

    def run(self) -> None:
        self._remove_leftovers()
        self._most = self._bytes_on_disk()
        try:
            self._retries.call(self._attempt)
        finally:
            self._remove_leftovers()

    def _attempt(self) -> None:
        with self._child() as events:
            try:
                self._watch(events)
            except HubError as failure:
                if failure.kind == "unreachable":  # a firewall may let the Hub through, and not Xet's storage
                    self._without_xet = True
                raise
            finally:
                self._note_gain(self._bytes_on_disk())

    def _watch(self, events: queue.SimpleQueue[Event]) -> None:
        stall = _TIMEOUTS_IN_A_STALL * constants.HF_HUB_DOWNLOAD_TIMEOUT
        deadline, on_disk, polled = time.monotonic() + _STARTING_SECONDS + stall, self._bytes_on_disk(), 0.0
        while (now := time.monotonic()) < deadline:
            event: Event = {}
            with suppress(queue.Empty):
                event = events.get(timeout=_POLL_SECONDS)
            if "done" in event:
                return
            if "error" in event:
                raise HubError(event["error"], event["kind"], event["retry_after"])
            if "status" in event:
                if event["retry_after"] >= self._retries.seconds_left:
                    raise HubError(f"it answered {event['status']}", "busy", event["retry_after"])
                logger.warning("The Hub answered %d for a file of %s.", event["status"], self._repo)
                deadline = max(deadline, now + event["retry_after"] + stall)
            if "received" in event:
                deadline = time.monotonic() + stall
            # The disk also shows the work of another process, whose lock this one may be waiting for.
            if now - polled >= _POLL_SECONDS:
                polled, before, on_disk = now, on_disk, self._bytes_on_disk()
                if on_disk != before:
                    deadline = max(deadline, now + stall)
                    self._note_gain(on_disk)
                    self._report(on_disk)
        self._without_xet = True
        raise HubError(f"nothing arrived for {stall:g} s", "busy")

    def _report(self, on_disk: int) -> None:
        if total := sum(self._sizes.values()):
            self._progress.report("Downloading: %.0f of %.0f MB", min(on_disk, total) / 1e6, total / 1e6)
        else:  # some mirrors list no sizes
            self._progress.report("Downloading: %.0f MB", on_disk / 1e6)

    def _note_gain(self, on_disk: int) -> None:
        """Only getting further than before counts, or a download that always breaks at one place would never end."""
        if on_disk > self._most:
            self._most = on_disk
            self._retries.gained()

    @contextmanager
    def _child(self) -> Iterator[queue.SimpleQueue[Event]]:
        command = [sys.executable, "-P", "-m", f"{__package__}.download_program", self._repo, self._snapshot.name]
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "HF_ENDPOINT": constants.ENDPOINT,
            "HF_HUB_CACHE": str(self._snapshot.parents[2]),
            **({"HF_HUB_DISABLE_XET": "1"} if self._without_xet else {}),
        }
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with tempfile.TemporaryFile() as log:
            child = subprocess.Popen(
                [*command, *self._sizes],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # so that Ctrl-C reaches only this process, which lets the child clean up
            )
            assert child.stdin is not None
            reader = threading.Thread(target=_read_events, args=(child.stdout, log, events), daemon=True)
            reader.start()
            try:
                yield events
            finally:
                child.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(5)
                child.kill()
                child.wait()
                reader.join()

    def _bytes_on_disk(self) -> int:
        total = 0
        for path in [*(self._snapshot / name for name in self._sizes), *self._blobs.glob("*.incomplete")]:
            with suppress(OSError):
                total += path.stat().st_size
        return total

    def _remove_leftovers(self) -> None:
        """A pod that is killed leaves its unfinished files, and the Hub's client neither resumes nor removes them."""
        for path in self._blobs.glob("*.incomplete"):
            with suppress(OSError):
                finished = path.with_name(path.name.partition(".")[0])
                if finished.exists() or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()


def _read_events(pipe: IO[bytes], log: IO[bytes], events: queue.SimpleQueue[Event]) -> None:
    with pipe:
        for line in pipe:
            if line.startswith(b'{"'):
                events.put(json.loads(line))
    log.seek(0)
    last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    ended = f"the downloading process ended early ({last_line or 'it may have run out of memory'})"
    events.put({"error": ended, "kind": "unreachable", "retry_after": 0})

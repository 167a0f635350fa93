"""This project's server as one side of a comparison."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from deployments.cli.bench.measure import Target
from deployments.cli.server_process import Server, qwen2vl_serve
from scripts.bench.targets.sides import Remote

_SETTLING_SECONDS = 1.5  # for the timers that came due during a pause
_LONGEST_PAUSE_SECONDS = 40


class Ours(Remote):
    def __init__(self, name: str, server: Server) -> None:
        super().__init__(name, Target(f"{server.url}/v1"))
        self.server, self._paused = server, False
        self._resume = threading.Event()

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self.server.process.pid), *self.server.descendants()]

    def set_paused(self, paused: bool) -> None:
        """Even an idle Ray keeps a core partly busy, which would slow whoever else is being timed."""
        if paused == self._paused:
            return
        self._paused = paused
        if paused:
            self._resume.clear()
            self._pauser = threading.Thread(target=self._stay_paused, daemon=True)
            self._pauser.start()
            return
        self._resume.set()
        self._pauser.join()
        time.sleep(_SETTLING_SECONDS)
        self.server.wait_until_healthy()

    def _stay_paused(self) -> None:
        """Ray's processes give each other up after a minute's silence, so they run for a moment now and then."""
        while True:
            self._signal(psutil.Process.suspend)
            self._resume.wait(_LONGEST_PAUSE_SECONDS)
            self._signal(psutil.Process.resume)
            if self._resume.wait(_SETTLING_SECONDS):
                return

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                send(process)


@contextmanager
def serve(name: str, checkpoint: Path, *flags: object) -> Iterator[Ours]:
    with qwen2vl_serve("--model-id", checkpoint, "--device", "cpu", *flags) as server:
        server.wait_until_healthy(seconds=1800)
        ours = Ours(name, server)
        try:
            yield ours
        finally:
            ours.set_paused(False)

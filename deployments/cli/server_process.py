"""A real server in a child process, for `verify`, the demo, the benchmarks and the tests."""

import errno
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from deployments.cli.local_ray import loopback_environment
from deployments.import_path import runs_from_working_directory
from deployments.telemetry import status


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log_file: Path
    status_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def reported(self, kind: type[status.Kind]) -> list[status.Kind]:
        return status.reported(self.status_file, kind)

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def shards(self) -> list[psutil.Process]:
        return self.actors("Shard")

    def actors(self, name: str) -> list[psutil.Process]:
        """Returns the processes of one kind: Shard, Scheduler, Ingress or Metrics."""
        found = []
        for process in self.descendants():
            with suppress(psutil.Error):
                if re.match(rf"ray::(ServeReplica:[^:]*:)?{name}\b", " ".join(process.cmdline())):
                    found.append(process)
        return found

    def metrics(self) -> dict[str, float]:
        """Returns each sample of /metrics, keyed by its name and labels as they are written there."""
        text = httpx.get(f"{self.url}/metrics", timeout=30, trust_env=False).raise_for_status().text
        return {name: float(value) for name, value in re.findall(r"^([^#\s]+) (\S+)$", text, re.MULTILINE)}

    def is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", timeout=10, trust_env=False).status_code == 200
        return False

    def wait_until_healthy(self, seconds: float = 300, echo: bool = False) -> None:
        """With `echo`, this prints the project's own log lines while it waits."""
        deadline, shown = time.monotonic() + seconds, 0
        while True:
            healthy = self.is_healthy()
            lines = re.findall(r" qwen2vl -- ([^\x1b\n]*)", self.log)  # without Ray's notes, which are in colour
            if echo and lines[shown:]:
                print("\n".join(f"  {line}" for line in lines[shown:]), flush=True)
            shown = len(lines)
            if healthy:
                return
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start. The end of its log:\n{self.log[-3000:]}")
            time.sleep(0.5)

    def wait_until_serving(self) -> None:
        """Waits until all of the first replicas of `qwen2vl serve` are up. A server is healthy as soon as one is."""
        while not self.reported(status.Serving):
            self.wait_until_healthy()
            time.sleep(0.5)


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def free_port() -> int:
    """It is below the range that the system hands out, from which a starting Ray could take it before it is used."""
    while True:
        port = 20_000 + secrets.randbelow(10_000)
        try:
            with socket.create_server(("127.0.0.1", port)):
                return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


@contextmanager
def qwen2vl_serve(
    *flags: object, variables: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Server]:
    """Starts `qwen2vl serve` on a free port, and does not wait for it."""
    port = free_port()
    # Without -P, Python would take a `deployments` in the working directory for ours.
    python = [sys.executable] if runs_from_working_directory() and not cwd else [sys.executable, "-P"]
    command = [*python, "-m", "deployments", "serve", *map(str, flags), "--port", str(port)]
    # The real HOME is for a `~` in a flag. The command itself gives Ray another one.
    home = {"HOME": os.path.expanduser("~")}
    with running(command, port, {**home, **(variables or {})}, cwd) as server:
        yield server


@contextmanager
def running(
    command: Sequence[str], port: int, variables: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Server]:
    """Runs a command that starts Ray, on loopback. Afterwards nothing that it started is left."""
    with (
        loopback_environment() as loopback,
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        tempfile.NamedTemporaryFile(suffix=".jsonl") as events,
    ):
        environment = {**os.environ, **loopback, status.VARIABLE: events.name, **(variables or {})}
        process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name), Path(events.name))
        try:
            yield server
        finally:
            started = server.descendants()
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            for left in psutil.wait_procs(started, timeout=5)[1]:
                with suppress(psutil.NoSuchProcess):
                    left.kill()

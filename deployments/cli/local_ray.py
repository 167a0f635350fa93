"""A private Ray on this machine that uses 127.0.0.1, reports nothing and probes no metadata address."""

import os
import secrets
import signal
import site
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

import psutil
from huggingface_hub import constants

from deployments.import_path import runs_from_working_directory
from engine.errors import SetupError

# Ray's housekeeping takes CPU time from the model. A value in the user's environment overrides each of these.
_QUIETER = {
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # look for new log files twice a second, not ten times
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # only the dashboard reads these too
    "RAY_event_stats": "0",  # timings of Ray's own event loops, for its debug files
    "RAY_num_workers_soft_limit": "0",  # keep no spare worker: each process here is an actor, and lives long
    "RAY_prestart_worker_first_driver": "0",  # or Ray starts a worker for each core, only to stop them unused
    "RAY_enable_worker_prestart": "0",
}
_NODE_SECONDS = 5
_UNDER_HOME = {
    "XDG_CACHE_HOME": "~/.cache",
    "XDG_CONFIG_HOME": "~/.config",
    "TRITON_HOME": "~",  # Triton's compiled kernels
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",  # the driver's compiled kernels
}


@contextmanager
def loopback_environment() -> Iterator[dict[str, str]]:
    """Variables for the process that starts Ray. They must be set before it imports Ray."""
    with tempfile.TemporaryDirectory(prefix="qwen2vl-home-", ignore_cleanup_errors=True) as home:
        # Even with usage reports off, Ray asks the cloud metadata addresses which cloud it is on, unless it
        # finds this file in HOME. So Ray gets a HOME of its own, and what belongs in the real one is pinned.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        # If Ray made its token itself, it would announce that in a log line that is never JSON.
        Path(home, ".ray").mkdir(0o700)
        Path(home, ".ray", "auth_token").touch(0o600)
        Path(home, ".ray", "auth_token").write_text(secrets.token_hex(32))
        yield {
            **_in_the_real_home(),
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes the node's address 127.0.0.1
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_worker_niceness": "0",
            "RAY_DEDUP_LOGS": "0",  # or the request lines of several ingresses would be taken for repeats
            "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen replica cannot drain
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo"),
            **{name: os.environ.get(name, value) for name, value in _QUIETER.items()},
        }


def _in_the_real_home() -> dict[str, str]:
    """Pins every path that depends on HOME, by default or through a `~`, to the user's real home."""
    paths = {name: os.environ.get(name) or default for name, default in _UNDER_HOME.items()}
    paths |= {name: value for name, value in os.environ.items() if value.startswith("~/") and name != "API_KEY"}
    return {
        **{name: os.path.expanduser(path) for name, path in paths.items()},
        **{name: getattr(constants, name) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH")},
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextmanager
def local_ray(echo_logs: bool = True, variables: Mapping[str, str] | None = None) -> Iterator[Callable[[], bool]]:
    """Runs Ray for the length of the block, and leaves no process behind.

    It yields a function that says whether Ray is alive. `variables` are for Ray's processes, and not for this one.
    """
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise RuntimeError("Set the variables of loopback_environment() before importing Ray.")
    import ray

    started: set[psutil.Process] = set()

    def note_descendants() -> None:
        """If the raylet dies, its workers are no longer our descendants, so they are remembered."""
        started.difference_update([process for process in started if not process.is_running()])
        started.update(psutil.Process().children(recursive=True))

    def is_alive() -> bool:
        note_descendants()
        return all(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in vital)

    try:
        # An exception halfway through ray.init leaves its C++ side in a state that crashes the interpreter later.
        signalled: list[int] = []
        _handle_signals(lambda number, frame: signalled.append(number))
        # Ray puts the working directory first on its workers' path, unless it takes the job for a remote client's.
        # Starting it from another folder would also avoid that, but would break every relative path in a variable.
        job = ray.job_config.JobConfig(_client_job=not runs_from_working_directory())
        try:
            with _starting_ray(variables or {}):
                ray.init(address="local", include_dashboard=False, log_to_driver=echo_logs, job_config=job)
        except Exception as error:  # one of its timeouts is a bare Exception
            if signalled:
                raise KeyboardInterrupt from None
            raise ray_failure("Ray did not start", error) from None
        stop_on_signals()
        if signalled:
            raise KeyboardInterrupt
        vital = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
        yield is_alive
    finally:
        _handle_signals(signal.SIG_IGN)
        note_descendants()
        ray.shutdown()
        for process in started:  # such as a download, which then removes its unfinished files
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        for process in psutil.wait_procs(list(started), timeout=3)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def _starting_ray(variables: Mapping[str, str]) -> Iterator[None]:
    from ray._private.node import Node

    def start_raylet(node: Node, *args: Any, start: Any = Node.start_raylet, **kwargs: Any) -> None:
        """Ray would look only once a second for the node to be up."""
        start(node, *args, **kwargs)
        deadline = time.monotonic() + _NODE_SECONDS
        while not node.get_gcs_client().get_all_node_info(_NODE_SECONDS) and time.monotonic() < deadline:
            time.sleep(0.02)

    if runs_from_working_directory():  # a worker preloads modules before it has the job's path
        variables = {**variables, "PYTHONPATH": os.pathsep.join(filter(None, [os.getcwd(), os.getenv("PYTHONPATH")]))}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        # With one node and no dashboard, these two processes have nothing to do. `ray.init` has no switch for them.
        with patch.multiple(Node, start_monitor=DEFAULT, start_api_server=DEFAULT, start_raylet=start_raylet):
            yield
    finally:  # what Ray itself has set must stay
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def ray_failure(what: str, error: Exception) -> SetupError:
    """Ray's message may hold a traceback, whose last line is the cause."""
    cause = (str(error).strip() or type(error).__name__).splitlines()[-1].strip().rstrip(".")
    return SetupError(
        f"{what}: {cause}. If this machine is busy, try again when it is less so. "
        "Ray's logs are in ray/session_latest/logs, under RAY_TMPDIR or the temporary folder."
    )


def stop_on_signals() -> None:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that clean-up runs."""
    _handle_signals(signal.default_int_handler)


def _handle_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, handler)

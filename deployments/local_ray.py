"""A private Ray on this machine that uses 127.0.0.1, reports nothing and probes no metadata address."""

import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import constants

# Ray's housekeeping takes its time from the model's cores. Each of these yields to the user's own value.
_QUIETER = {
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # look for new log files twice a second, not ten times
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "REPORTER_UPDATE_INTERVAL_MS": "60000",  # likewise
    "RAY_event_stats": "0",  # timings of Ray's own event loops, for its debug files
    "RAY_num_workers_soft_limit": "0",  # keep no spare worker: each process here is an actor, and lives long
}


@contextmanager
def loopback_environment() -> Iterator[dict[str, str]]:
    """Variables for the process that starts Ray. They must be set before it imports Ray."""
    with tempfile.TemporaryDirectory(prefix="qwen2vl-home-", ignore_cleanup_errors=True) as home:
        # Even with usage reports off, Ray asks the cloud metadata addresses which cloud it is on, unless it
        # finds this file in HOME. So Ray gets a HOME of its own, and what belongs in the real one is pinned.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, ".ray").mkdir(0o700)  # if Ray made its token itself, it would say so in a line that is never JSON
        Path(home, ".ray", "auth_token").touch(0o600)
        Path(home, ".ray", "auth_token").write_text(secrets.token_hex(32))
        yield {
            "HOME": home,
            "HF_HOME": constants.HF_HOME,
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")),
            "TRITON_HOME": os.environ.get("TRITON_HOME", os.path.expanduser("~")),  # its compiled kernels
            "PYTHONUSERBASE": site.getuserbase(),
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


@contextmanager
def local_ray(echo_logs: bool = True) -> Iterator[Callable[[], bool]]:
    """Run Ray for the length of the block, which gets a test of whether it is alive. Afterwards no process is left."""
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise RuntimeError("Set the variables of loopback_environment() before importing Ray.")
    import ray

    try:
        # An exception halfway through ray.init leaves its C++ side in a state that crashes the interpreter later.
        signalled: list[int] = []
        _handle_signals(lambda number, frame: signalled.append(number))
        ray.init(address="local", include_dashboard=False, log_to_driver=echo_logs)
        stop_on_signals()
        if signalled:
            raise KeyboardInterrupt
        vital = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
        yield lambda: all(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in vital)
    finally:
        _handle_signals(signal.SIG_IGN)
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in psutil.wait_procs(started, timeout=3)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def stop_on_signals() -> None:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that clean-up runs."""
    _handle_signals(signal.default_int_handler)


def _handle_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, handler)

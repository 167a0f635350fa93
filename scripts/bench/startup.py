"""The time from `qwen2vl serve` to a 200 from /health, and from the death of the model's replica to the next 200.

mkdir /tmp/old && git archive e998932 | tar -x -C /tmp/old
python -m scripts.bench.startup MODEL --baseline /tmp/old [--rounds 3] [-- FLAGS OF SERVE]

The two trees take turns. Each runs from a copy with compiled bytecode, as an installed package does, and starts once
before it is timed, so that its kernels are compiled and its files are in memory.
"""

import argparse
import compileall
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil

from deployments.cli.server_process import Server, alive, free_port, running

_POLL_SECONDS = 0.1
_MOST_SECONDS = 600


class Start(NamedTuple):
    health: float
    cpu: float  # of all the server's processes, until then
    replica: float


def is_healthy(port: int) -> bool:
    """With the standard library, since making an httpx client ten times a second would take half of a core."""
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def wait_until_healthy(server: Server, port: int) -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while not is_healthy(port):
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The server did not start:\n{server.log[-3000:]}")
        time.sleep(_POLL_SECONDS)


def measure(tree: Path, model: Path, flags: list[str]) -> Start:
    port, began = free_port(), time.monotonic()
    command = [sys.executable, "-m", "deployments", "serve", "--model-id", str(model), "--port", str(port), *flags]
    with running(command, port, {"PYTHONPATH": str(tree)}, tree) as server:
        wait_until_healthy(server, port)
        health = time.monotonic() - began
        processes = alive([psutil.Process(server.process.pid), *server.descendants()])
        cpu = sum(sum(process.cpu_times()[:4]) for process in processes)

        server.wait_until_healthy()
        time.sleep(2)  # for the command to see that the application runs
        [scheduler] = server.actors("Scheduler")
        began = time.monotonic()
        scheduler.kill()
        time.sleep(1)
        wait_until_healthy(server, port)
        replica = time.monotonic() - began
        for line in server.log.splitlines():
            if "tarted in " in line and " qwen2vl -- " in line:
                print(f"    {line.partition(' qwen2vl -- ')[2]}")
    return Start(health, cpu, replica)


def installed(tree: Path, folder: Path) -> Path:
    for package in ("engine", "deployments"):
        shutil.copytree(tree / package, folder / package)
    compileall.compile_dir(folder, quiet=1)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--baseline", type=Path, required=True, help="Another checkout of the project.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="Both trees have started before, so time every start.")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_intermixed_args()

    trees = {"baseline": args.baseline, "this tree": Path(__file__).parents[2]}
    starts: dict[str, list[Start]] = {name: [] for name in trees}
    with tempfile.TemporaryDirectory() as folder:
        copies = {name: installed(tree, Path(folder, str(i))) for i, (name, tree) in enumerate(trees.items())}
        for number in range(int(args.warm), args.rounds + 1):
            for name, tree in copies.items():
                start = measure(tree, args.model.resolve(), args.flags)
                print(f"{name}, round {number}:", *(f"{k} {v:.1f} s" for k, v in start._asdict().items()), flush=True)
                if number:
                    starts[name].append(start)

    print("\n| Median seconds | Baseline | This tree | Ratio |\n| --- | --- | --- | --- |")
    for i, title in enumerate(["To /health", "CPU time until then", "To replace a killed replica"]):
        old, new = (statistics.median(start[i] for start in each) for each in starts.values())
        print(f"| {title} | {old:.1f} | {new:.1f} | {new / old:.2f} |")


if __name__ == "__main__":
    main()

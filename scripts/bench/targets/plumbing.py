"""The rows that use a model that costs nothing. Each has a script of its own, which starts its own Ray."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from scripts.bench.targets.arena import Arena
from scripts.bench.targets.results import TargetRow, compared


def step_rows(arena: Arena) -> Iterator[TargetRow]:
    result = _run(arena, "scripts.bench.step_overhead")
    detail = f"{result['shards']} shards and {result['sequences']} sequences, with a model that costs nothing"
    samples = {"ours": result["runs"]}
    yield TargetRow("Time per step outside the model", result["ms_per_step"], 1, detail, "ms", True, samples)


def streaming_rows(arena: Arena) -> Iterator[TargetRow]:
    result = _run(arena, "scripts.bench.streaming")
    ours, theirs = result["relay"]["runs"], result["generators"]["runs"]
    yield compared("Streaming, 128 streams", 5, "tokens/s", ours, "one Serve generator per request", theirs)


def _run(arena: Arena, module: str) -> dict[str, Any]:
    arena.stop_server()
    arena.drop_baseline()
    command = [sys.executable, "-m", module, "--repeats", str(arena.repeats), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate()
        finally:
            process.terminate()  # and not killed, so that it stops its Ray
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])  # Ray prints there too

"""Serve ever longer prompts, and report the time and the shard's peak memory after each. Linux only."""

import argparse
import re
import time
from pathlib import Path

import httpx

from deployments.cli.server_process import qwen2vl_serve


def status_mib(pid: int, field: str) -> float:
    [kib] = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    with qwen2vl_serve(
        "--model-id", parser.parse_args().model, "--max-total-tokens", 40960, "--device", "cpu"
    ) as server:
        server.wait_until_healthy(seconds=1800)
        [shard] = server.shards()
        idle = status_mib(shard.pid, "VmRSS")
        Path(f"/proc/{shard.pid}/clear_refs").write_text("5")  # forget the peak of loading
        print("| Prompt tokens | Seconds | Peak above idle, MiB |\n| --- | --- | --- |")
        for length in (5_000, 10_000, 20_000, 40_000):
            started = time.monotonic()
            body = {"messages": [{"role": "user", "content": "7" * length}], "max_tokens": 4}  # a digit is a token
            reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=None).raise_for_status().json()
            seconds, peak = time.monotonic() - started, status_mib(shard.pid, "VmHWM") - idle
            print(f"| {reply['usage']['prompt_tokens']:,} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()

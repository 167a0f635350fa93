"""The share of prompt tokens that land on a replica that has seen them: screenshot chats on three replicas.

python -m scripts.bench.routing
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from deployments.cli.bench.load import picture_url
from deployments.cli.server_process import Server, qwen2vl_serve
from scripts.models.standin import write_standin

SETUPS = {
    "Ray's default": "--request-router ray",
    "prefix": "--request-router prefix",
    "prefix, two ingresses": "--request-router prefix --min-ingress-replicas 2",
}


def converse(server: Server, number: int, turns: int) -> list[int]:
    """Sends an agent's task, and then a new screenshot each turn. Returns the size of each prompt."""
    rng, sizes = random.Random(number), []
    messages: list[dict[str, Any]] = [{"role": "system", "content": "You operate a computer. " * 4}]
    for turn in range(turns):
        screenshot = {"type": "image_url", "image_url": {"url": picture_url(672, 392, number * turns + turn)}}
        task = [] if turn else [{"type": "text", "text": f"Do task {number}."}]
        messages.append({"role": "user", "content": [*task, screenshot]})
        body = {"messages": messages, "max_tokens": rng.randint(8, 32), "ignore_eos": True}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=600).raise_for_status().json()
        messages.append({"role": "assistant", "content": f"click({rng.randrange(999)}, {rng.randrange(999)})"})
        sizes.append(reply["usage"]["prompt_tokens"])
        time.sleep(rng.uniform(0, 2))  # the agent acts
    return sizes


def measure(server: Server, args: argparse.Namespace) -> tuple[float, float]:
    """Returns the share of tokens that the replicas had seen, and the share that repeats an earlier turn."""
    with ThreadPoolExecutor(args.at_once) as pool:
        chats = list(pool.map(lambda number: converse(server, number, args.turns), range(args.conversations)))
    total = sum(map(sum, chats))
    while (metrics := server.metrics())["qwen2vl_prompt_tokens_total"] < total:
        time.sleep(0.5)
    return metrics["qwen2vl_prompt_tokens_seen_total"] / total, sum(sum(sizes[:-1]) for sizes in chats) / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=36)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--at-once", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_standin("tiny", Path(folder))
        print("| Router | Seen | Repeats an earlier turn |\n| --- | --- | --- |")
        for name, flags in SETUPS.items():
            with qwen2vl_serve("--model-id", folder, "--device", "cpu", "--min-replicas", 3, *flags.split()) as server:
                server.wait_until_serving()
                seen, repeated = measure(server, args)
            print(f"| {name} | {seen:.1%} | {repeated:.1%} |", flush=True)


if __name__ == "__main__":
    main()

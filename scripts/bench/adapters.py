"""What loading an adapter costs on a real server: its own time, and the gaps in somebody else's stream."""

import argparse
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from deployments.cli.server_process import qwen2vl_serve

ROUNDS, TOKENS = 5, 64


def body(model: str | None, tokens: int) -> dict[str, Any]:
    return {"model": model, "prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


def seconds(client: httpx.Client, path: str, sent: dict[str, Any]) -> float:
    return client.post(path, json=sent).raise_for_status().elapsed.total_seconds()


def longest_gap(client: httpx.Client) -> float:
    with client.stream("POST", "/v1/completions", json=body(None, TOKENS) | {"stream": True}) as reply:
        times = [time.perf_counter() for line in reply.iter_lines() if line]
    return max(later - earlier for earlier, later in pairwise(times))


def one_round(client: httpx.Client, adapter: Path) -> dict[str, float]:
    load, found = {"lora_name": "a", "lora_path": str(adapter), "load_inplace": True}, {}
    found["Loading"] = seconds(client, "/v1/load_lora_adapter", load)
    for name in ("A first token, with the adapter yet to be read", "A first token, with the adapter in a slot"):
        found[name] = seconds(client, "/v1/completions", body("a", 1))
    found["A token of the base model"] = seconds(client, "/v1/completions", body(None, TOKENS)) / TOKENS
    found["A token with the adapter"] = seconds(client, "/v1/completions", body("a", TOKENS)) / TOKENS
    for reloads, name in enumerate(("beside a request for the adapter", "beside a reload and such a request")):
        with ThreadPoolExecutor(1) as pool:
            gap = pool.submit(longest_gap, client)
            time.sleep(8 * found["A token of the base model"])
            if reloads:
                seconds(client, "/v1/load_lora_adapter", load)
            seconds(client, "/v1/completions", body("a", 1))
            if gap.done():
                raise SystemExit("The stream ended before the adapter was used. Try a larger model.")
            found[f"The longest gap in a stream, {name}"] = gap.result()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("adapter", type=Path, help="a folder in PEFT's format, of rank 16 or less")
    args, key = parser.parse_args(), secrets.token_hex()
    adapter = args.adapter.resolve()
    flags = ["--model-id", args.model, "--allow-runtime-lora-updating", "--allowed-lora-path", adapter]
    with qwen2vl_serve(*flags, variables={"API_KEY": key}) as server:
        server.wait_until_healthy()
        with httpx.Client(base_url=server.url, headers={"x-api-key": key}, timeout=300, trust_env=False) as client:
            rounds = [one_round(client, adapter) for _ in range(ROUNDS)]
    print("| Work | Median, ms |\n| --- | --- |")
    for name in rounds[0]:
        print(f"| {name} | {1e3 * median(each[name] for each in rounds):.0f} |")


if __name__ == "__main__":
    main()

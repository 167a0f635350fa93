"""The time from one step to the next, in a real server whose model costs nothing.

python -m scripts.bench.step_overhead

That covers planning, the transport, building the batch, drawing tokens, decoding their text and relaying them.
"""

import argparse
import asyncio
import json
import os
import statistics
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from deployments.cli.local_ray import loopback_environment
from scripts.bench.streaming import ask

if TYPE_CHECKING:
    from scripts.bench.free_model import FreeServer


def run(server: "FreeServer", sequences: int, tokens: int) -> dict[str, Any]:
    before = server.cpu_seconds()
    asyncio.run(ask(server.url, sequences, tokens, stream=False))
    after, steps = server.cpu_seconds(), server.take_steps()
    gaps = [1000 * (end - start) for (start, running), (end, _) in pairwise(steps) if running == sequences]
    if len(gaps) < tokens / 4:
        raise RuntimeError(f"Only {len(gaps)} steps had all {sequences} sequences. Raise --tokens.")
    return {
        "ms_per_step": round(statistics.median(gaps), 3),
        "mean_ms": round(statistics.mean(gaps), 3),
        "steps": len(gaps),
        # This covers the whole run, including the steps in which requests arrive and end.
        "cpu_ms_per_step": {kind: round(1000 * (after[kind] - before[kind]) / len(steps), 3) for kind in after},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=2000, help="In each sequence.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with loopback_environment() as environment:
        os.environ.update(environment)
        from scripts.bench.free_model import free_server

        room = args.sequences * (args.tokens + 64)
        with free_server(num_shard=args.shards, max_batch_total_tokens=room) as server:
            runs = [run(server, args.sequences, args.tokens) for _ in range(args.repeats)]
    runs.sort(key=lambda run: run["ms_per_step"])
    result = {"shards": args.shards, "sequences": args.sequences, **runs[len(runs) // 2]}
    result["runs"] = [run["ms_per_step"] for run in runs]
    print(json.dumps(result) if args.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()

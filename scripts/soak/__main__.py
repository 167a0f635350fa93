"""python -m scripts.soak [--family qwen3_5] [FLAGS OF `qwen2vl serve`]

Two replicas of two shards serve the `tiny` stand-in in float32, with a cache small enough to preempt. One replica is
killed or frozen again and again. The other is spared, so that its memory tells of the whole run. With `--family`,
they serve that family's stand-in.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from deployments.cli.server_process import Server, alive, qwen2vl_serve
from deployments.telemetry.status import ShardStarted
from scripts.models.standin import write_standin
from scripts.models.standin_families import FAMILIES, write_family
from scripts.soak.traffic import ROUTE, Body, ask, bad_request, good_request, leave

FLAGS = "--device cpu --dtype float32 --num-shard 2 --min-replicas 2 --max-batch-total-tokens 4096 --step-timeout 12"
HELD = (
    *("qwen2vl_kv_pages_used", "qwen2vl_recurrent_states_used"),
    *("qwen2vl_requests_open", "tgi_queue_size", "tgi_batch_current_size"),
)
SHOWN = (
    *("qwen2vl_resumes_total", "qwen2vl_preemptions_total", "qwen2vl_prompt_tokens_total"),
    *("qwen2vl_prompt_tokens_cached_total", "qwen2vl_drafted_tokens_total", "qwen2vl_accepted_tokens_total"),
)
MOST_GROWTH = 0.05  # of a process's memory, over the second half of the run


class Soak:
    def __init__(self, server: Server, client: httpx.AsyncClient, args: argparse.Namespace) -> None:
        self.server, self.client, self.args = server, client, args
        self.rng = random.Random(args.seed)
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.problems: list[str] = []
        self.memory: dict[str, list[float]] = {}  # MiB after each quarter

    async def run(self) -> None:
        bodies = [good_request(self.rng) for _ in range(self.args.distinct)]
        # A salt of its own keeps each calm answer from the prefix cache, so a stale page or state cannot shape it.
        salted = [body | {"cache_salt": f"calm {number}"} for number, body in enumerate(bodies)]
        calm = list(zip(bodies, [await ask(self.client, body, stream=False) for body in salted], strict=True))
        self.spared = await self._find_a_replica_to_spare()
        breaking = asyncio.create_task(self._break_things())
        for quarter in range(4):
            numbers = iter(range(quarter, self.args.requests, 4))
            await asyncio.gather(*(self._client(numbers, calm) for _ in range(self.args.clients)))
            self._note_memory()
            print(f"{quarter + 1}/4: {dict(self.outcomes)}, {dict(self.faults)}", flush=True)
        breaking.cancel()
        with suppress(asyncio.CancelledError):
            await breaking

        await self._both_replicas()
        await asyncio.sleep(12)  # until the last replica that was killed has left the gauges
        self.metrics = self.server.metrics()
        self.problems += [f"{name} is {self.metrics[name]:g} at the end." for name in HELD if self.metrics[name]]
        for name, (_, half, _, end) in self.memory.items():
            if end > half * (1 + MOST_GROWTH):
                self.problems.append(f"{name} grew from {half:.0f} to {end:.0f} MiB.")

    async def _client(self, numbers: Iterator[int], calm: list[tuple[Body, tuple[str, str]]]) -> None:
        for number in numbers:
            rng = random.Random(f"{self.args.seed} {number}")
            (body, expected), stream, kind = rng.choice(calm), rng.random() < 0.7, rng.random()
            try:
                if kind < 0.1:
                    outcome = "refused"
                    if (status := (await self.client.post(ROUTE, content=bad_request(rng))).status_code) != 400:
                        raise httpx.HTTPError(f"bad input got a {status}")
                elif kind < 0.2:
                    outcome = "left"
                    await leave(self.client, body, stream, seconds=10 ** rng.uniform(-2.5, 0.3))
                else:
                    outcome = "equal"
                    if (answer := await ask(self.client, body, stream)) != expected:
                        raise httpx.HTTPError(f"{answer} differs from {expected}")
            except httpx.HTTPError as error:
                outcome = "wrong"
                self.problems.append(f"Request {number}: {error!r}")
            self.outcomes[outcome] += 1

    async def _find_a_replica_to_spare(self) -> list[psutil.Process]:
        before = self._model()
        self.server.actors("Scheduler")[0].kill()
        while len(alive(before)) > len(before) / 2:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        return alive(before)

    async def _break_things(self) -> None:
        while True:
            await self._both_replicas()
            await asyncio.sleep(self.rng.uniform(2, 15))
            kind, harm = self.rng.choice(["Scheduler", "Shard"]), self.rng.choice(["kill", "kill", "suspend"])
            victim = self.rng.choice([process for process in self.server.actors(kind) if process not in self.spared])
            getattr(victim, harm)()
            self.faults[f"{harm} {kind}"] += 1
            while alive([victim]):  # noqa: ASYNC110
                await asyncio.sleep(0.5)

    async def _both_replicas(self) -> None:
        """Waits until the replica that the last fault ended has been replaced."""
        while self._replicas_started() < 3 + self.faults.total():  # noqa: ASYNC110
            await asyncio.sleep(1)

    def _replicas_started(self) -> int:
        return sum(shard.rank == 0 for shard in self.server.reported(ShardStarted))

    def _model(self) -> list[psutil.Process]:
        return self.server.actors("Scheduler") + self.server.shards()

    def _note_memory(self) -> None:
        for kind in ("ProxyActor", "Ingress", "Metrics", "Scheduler", "Shard"):
            lasting = [p for p in self.server.actors(kind) if p in self.spared or kind not in ("Scheduler", "Shard")]
            self.memory.setdefault(kind, []).append(sum(p.memory_full_info().uss for p in lasting) / 2**20)


async def soak(server: Server, args: argparse.Namespace) -> list[str]:
    async with httpx.AsyncClient(base_url=server.url, timeout=600, trust_env=False) as client:
        started, run = time.monotonic(), Soak(server, client, args)
        await run.run()
    print(f"\n{run.outcomes.total()} requests in {time.monotonic() - started:.0f} s")
    for name in (*SHOWN, *HELD):
        print(f"{name}: {run.metrics[name]:g}")
    for name, quarters in run.memory.items():
        print(f"{name}, MiB after each quarter:", *(f"{size:.0f}" for size in quarters))
    return run.problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--distinct", type=int, default=200, help="Good requests to draw from. Each first runs alone.")
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", choices=FAMILIES)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        write_standin("tiny", folder := Path(temporary, "tiny"))
        if args.family:
            write_family(args.family, folder := Path(temporary, args.family), Path(temporary, "tiny"))
        with qwen2vl_serve("--model-id", folder, *FLAGS.split(), *flags) as server:
            server.wait_until_serving()
            problems = asyncio.run(soak(server, args))
    print(*problems or ["Passed."], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()

"""Each way to send a step to Ray actors, and each way for CPU ranks to add tensors, side by side.

python -m scripts.bench.transport
"""

import argparse
import asyncio
import json
import os
import pickle
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from deployments.cli.local_ray import local_ray, loopback_environment
from deployments.transport.framing import Address
from deployments.transport.step_link import Links, Listener

_HOST = "127.0.0.1"
_PAYLOADS = {"4 KB": (2**12, 300), "3 MB": (3 * 2**20, 30)}  # bytes, and repeats


class Rank:
    def pid(self) -> int:
        return os.getpid()

    def step(self, plan: Any) -> bytes:
        return bytes(1024)

    def listen(self) -> Address:
        self._listener = Listener(_HOST)
        return self._listener.address

    def run(self, answers: bool) -> None:
        self._listener.serve(self.step, answers)

    def host_store(self) -> int:
        from engine.parallel.group import host_store

        self._store = host_store(_HOST)
        return self._store.port

    def all_reduces(self, port: int, rank: int, size: int) -> dict[str, Any]:
        import torch

        from engine.parallel.group import Distributed
        from engine.parallel.shared_memory import SharedMemory

        torch.set_num_threads(1)
        store = torch.distributed.TCPStore(_HOST, port)
        ways = {
            "gloo": Distributed.gloo(store, rank, size, _HOST),
            "shared memory": SharedMemory.connect(store, rank, size),
        }

        def cost(way: Any, length: int, repeats: int) -> dict[str, float]:
            tensor = torch.zeros(length // 4)

            async def once() -> None:
                way.all_reduce(tensor)

            return asyncio.run(timed(once, repeats, [os.getpid()]))

        return {
            f"all-reduce, {name}, {label}": cost(way, *payload)
            for label, payload in _PAYLOADS.items()
            for name, way in ways.items()
            if way
        }


async def timed(once: Callable[[], Awaitable[Any]], repeats: int, pids: list[int]) -> dict[str, float]:
    def cpu_seconds() -> float:
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

    for _ in range(5):
        await once()
    times, before = [], cpu_seconds()
    for _ in range(repeats):
        started = time.perf_counter()
        await once()
        times.append(time.perf_counter() - started)
    return {
        "ms": round(1000 * statistics.median(times), 3),
        "cpu_ms": round(1000 * (cpu_seconds() - before) / repeats, 2),
    }


async def measure(size: int) -> dict[str, Any]:
    import numpy as np
    import ray
    from ray.dag import InputNode, MultiOutputNode

    ranks: list[Any] = [ray.remote(Rank).options(num_cpus=0, enable_task_events=False).remote() for _ in range(size)]
    pids, result = [os.getpid(), *ray.get([rank.pid.remote() for rank in ranks])], {}

    async def try_way(name: str, send: Callable[[Any], Awaitable[Any]]) -> None:
        for label, (length, repeats) in _PAYLOADS.items():
            plan = np.ones(length, np.uint8)
            result[f"step, {name}, {label}"] = await timed(lambda: send(plan), repeats, pids)  # noqa: B023

    async def call_actors(plan: Any) -> None:
        pickled = pickle.dumps(plan, 5)
        argument = ray.put(pickled) if len(pickled) > 2**16 else pickled
        await asyncio.gather(*(rank.step.remote(argument) for rank in ranks))

    await try_way("actor calls", call_actors)

    links = Links()
    await links.connect(ray.get([rank.listen.remote() for rank in ranks]))
    for index, rank in enumerate(ranks):
        rank.run.remote(answers=index == 0)
    await try_way("sockets", links.send)
    links.close()

    port = await ranks[0].host_store.remote()
    reduced = ray.get([rank.all_reduces.remote(port, index, size) for index, rank in enumerate(ranks)])[0]

    with InputNode() as given:
        outputs = MultiOutputNode([rank.step.bind(given) for rank in ranks])
    graph = outputs.experimental_compile(enable_asyncio=True, _buffer_size_bytes=2**22)

    async def run_graph(plan: Any) -> None:
        await asyncio.gather(*await graph.execute_async(pickle.dumps(plan, 5)))

    await try_way("compiled graph", run_graph)
    graph.teardown()
    return result | reduced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with loopback_environment() as environment:
        os.environ.update(environment)
        with local_ray(echo_logs=False):
            result = asyncio.run(measure(args.shards))
    print(json.dumps(result) if args.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
